"""Every private name of PyTorch's that unpad uses.

A name that this PyTorch lacks gets a stand-in and is listed in `MISSING`. PyTorch's own code then takes every call.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from operator import attrgetter, is_, methodcaller
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.compiler import is_exporting

from .. import _native

F = TypeVar("F", bound=Callable[..., Any])

MISSING: list[str] = []
REGISTRIES = ("_parameters", "_buffers", "_modules")
"""The dicts in which a module holds those."""
BOUND_CALLS = ("forward", "_compiled_call_impl")
"""The attributes of an instance that take over its calls."""
_OUR_CLASSES = __package__
"""Their `__module__`. Any other class may have attributes that hide a module's parameters."""
_CELL_WEIGHTS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
_CALL_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def _no(*_: object) -> bool:
    return False


def _find(path: str, stand_in: object = _no) -> Any:
    try:
        return attrgetter(path)(torch)
    except AttributeError:
        MISSING.append(f"torch.{path}")
        return stand_in


is_jit_tracing: Callable[[], bool] = _find("_C._is_tracing")
is_profiling: Callable[[], bool] = _find("_C._autograd._profiler_enabled")
has_any_autocast: Callable[[], bool] = _find("_C._is_any_autocast_enabled")
"""On any device. It is quicker than asking about one, whose name has to be parsed."""
is_batch_of_gradients: Callable[[Tensor], bool] = _find("_C._functorch.is_legacy_batchedtensor")
backward_pass_id: Callable[[], int] = _find("_C._current_graph_task_id")
"""Tells one run of the autograd engine from every other."""
will_run: Callable[[object], bool] = _find("_C._will_engine_execute_node")
"""Whether the current backward pass runs that node."""
is_outside_function: Callable[[], bool] = _find("_C._is_fwd_grad_enabled")
"""False in the `forward` of an `autograd.Function`, even where that turns gradients on."""
without_overrides: Callable[[], AbstractContextManager[None]] = _find("_C.DisableTorchFunction")
"""Within it, no `__torch_function__` is called."""
version: Callable[[Tensor], int] = attrgetter("_version")
"""Counts the changes in place that PyTorch tracks. An inference tensor has none."""

assume: Callable[[bool], None] = _find("_check")
"""Tells a trace what holds for a size that depends on values. It is checked when the graph runs."""
next_node_number: Callable[[], int] = _find("_C._autograd._get_sequence_nr")
node_number: Callable[[object], int] = methodcaller("_sequence_nr")
"""Autograd numbers its nodes in the order in which a thread makes them."""
LIBRARY: str | None = _find("_C.__file__", None)
"""The path of PyTorch's native module."""
DYNAMO_BUILDER = "torch._dynamo.variables.builder"

_saved_tensor_hooks = _find("_C._autograd._top_saved_tensors_default_hooks")
_count_dispatch_modes = _find("_C._len_torch_dispatch_stack")
_get_dispatch_mode = _find("_C._get_dispatch_mode")
_TRACING_MODES = (_find("_C._TorchDispatchModeKey.PROXY"), _find("_C._TorchDispatchModeKey.FAKE"))
_are_transforms_active = _find("_C._are_functorch_transforms_active")
_transforms = _find("_C._functorch.get_interpreter_stack")
_VMAP = _find("_C._functorch.TransformType.Vmap")
_has_dual_level = _find("autograd.forward_ad._current_level", None) is not None
_has_flat_weights = _find("nn.RNNBase._update_flat_weights", None) is not None
_find("Tensor._version")

_set_frame_strategy = _find("_C._dynamo.eval_frame.set_code_exec_strategy")
_FrameStrategy = _find("_C._dynamo.eval_frame._FrameExecStrategy")
_SKIP = _find("_C._dynamo.eval_frame._FrameAction.SKIP")
_exchange_table = _find("Tensor.__dlpack_c_exchange_api__")


def connect(plain_types: tuple[type, ...], plain_copy: Callable[[object], Tensor]) -> None:
    """Lets the native module read and make tensors."""
    if not _native.connect_pytorch(_exchange_table, plain_types, plain_copy):
        MISSING.append("version 1 of DLPack's exchange table")


def has_own_dispatch(tensor: Tensor) -> bool:
    """Whether its class gives PyTorch's kernels another meaning, and its memory with them."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def has_own_functions(tensor: Tensor) -> bool:
    """Whether its class gives PyTorch's functions another meaning."""
    owner = next(kind for kind in type(tensor).__mro__ if "__torch_function__" in vars(kind))
    return owner not in (Tensor, nn.Parameter)


def has_saved_tensor_hooks() -> bool:
    """Whether what autograd saves goes through hooks, as it does in a checkpoint."""
    return _saved_tensor_hooks(False) is not None


def current_stream(index: int) -> int:
    """The handle of a GPU's current stream. The public way makes an object, which takes microseconds."""
    raw = getattr(torch._C, "_cuda_getCurrentRawStream", None)
    return int(raw(index) if raw else torch.cuda.current_stream(index).cuda_stream)


def has_tracing_mode() -> bool:
    """Whether operations go to a proxy or to fake tensors."""
    return _count_dispatch_modes() > 0 and any(map(_get_dispatch_mode, _TRACING_MODES))


def has_transform() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is under way."""
    return _are_transforms_active() or (_has_dual_level and forward_ad._current_level >= 0)


def is_surely_eager() -> bool:
    """A quick test that no name is missing, and that nothing traces, transforms or watches operations."""
    if MISSING or is_jit_tracing() or _count_dispatch_modes() or _are_transforms_active():
        return False
    return forward_ad._current_level < 0 and not is_exporting()


def has_vmap() -> bool:
    """Whether `vmap` is among the transforms that are under way."""
    return any(transform.key() == _VMAP for transform in _transforms() or ())


def is_jagged_in_time(nested: Tensor) -> bool:
    """Whether the second axis is the jagged one."""
    return getattr(nested, "_ragged_idx", 1) == 1


def known_extremes(nested: Tensor) -> tuple[int | None, int | None]:
    """The least and the greatest length, where a jagged tensor knows them without looking at its offsets."""
    return getattr(nested, "_maybe_min_seqlen", None), getattr(nested, "_maybe_max_seqlen", None)


def output_kinds(node: Any) -> list[tuple[tuple[int, ...], torch.dtype]]:
    """The shape and dtype of each gradient that the `backward` of an `autograd.Function`'s node takes."""
    return [(tuple(each.shape), each.dtype) for each in node._input_metadata]


def forget_global_hook(number: int) -> None:
    """PyTorch keeps a trace of a removed hook that took keywords, and `torch.compile` would warn of it for ever."""
    getattr(torch.nn.modules.module, "_global_forward_hooks_with_kwargs", {}).pop(number, None)


def disable_dynamo(function: F) -> F:
    """As `torch.compiler.disable`, which takes seconds to import Dynamo and adds a wrapper to every call."""
    if MISSING:
        return cast(F, cast(Any, torch.compiler.disable)(function))
    vars(function)["_torchdynamo_disable"] = True
    _set_frame_strategy(function.__code__, _FrameStrategy(_SKIP, _SKIP))
    return function


def assume_constant(function: F) -> F:
    """As `torch.compiler.assume_constant_result`, which imports Dynamo too."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def dynamo_traces_layers() -> bool:
    """Whether Dynamo, which must be running, is told to take recurrent layers into its graphs."""
    return getattr(torch._dynamo.config, "allow_rnn", False)


def exempt_from_dynamos_refusal(builder: Any, layers: type) -> None:
    """Has the module `DYNAMO_BUILDER` treat instances of `layers`, and no others, as under `allow_rnn`."""
    wrap = getattr(getattr(builder, "VariableBuilder", None), "wrap_module", None)
    if wrap is None or not hasattr(builder.config, "allow_rnn"):
        return

    def wrap_module(self: object, value: object, *others: object, **options: object) -> object:
        with builder.config.patch(allow_rnn=True) if isinstance(value, layers) else nullcontext():
            return wrap(self, value, *others, **options)

    builder.VariableBuilder.wrap_module = wrap_module
    # PyTorch 2.11 fails in tracing this, which only its refusal of the layer before it kept it from trying.
    disable_dynamo(nn.utils.rnn.pad_packed_sequence)


def layer_weights(layer: nn.RNNBase) -> list[Tensor]:
    """The tensors that PyTorch's `forward` would use now, in its order."""
    if torch.compiler.is_dynamo_compiling() and _has_flat_weights:
        return [getattr(layer, name) for name in layer._flat_weights_names]
    if not _has_flat_weights:
        return [weight for direction in layer.all_weights for weight in direction]
    # Weight drop, pruning and parametrisations supply other tensors than the parameters, or hide those.
    names = layer._flat_weights_names
    may_hide = type(layer).__module__ != _OUR_CLASSES or not layer.__dict__.keys().isdisjoint(names)
    if may_hide or not all(map(is_, layer._flat_weights, map(layer._parameters.get, names))):
        layer._update_flat_weights()
    return layer._flat_weights  # type: ignore[return-value]


def has_hooks(module: nn.Module) -> bool:
    """Whether a call of it runs hooks of its own, forward or backward."""
    return any(hooks for name, hooks in vars(module).items() if name.endswith(_CALL_HOOKS))


def cell_weights(cell: nn.RNNCellBase) -> list[Any]:
    """`weight_ih`, `weight_hh`, `bias_ih` and `bias_hh`. A module takes a microsecond to look each attribute up."""
    attributes = cell.__dict__
    if type(cell).__module__ == _OUR_CLASSES and attributes.keys().isdisjoint(_CELL_WEIGHTS):
        try:
            own = attributes["_parameters"]
            return [own["weight_ih"], own["weight_hh"], own["bias_ih"], own["bias_hh"]]
        except KeyError:
            pass
    return [cell.weight_ih, cell.weight_hh, cell.bias_ih, cell.bias_hh]
