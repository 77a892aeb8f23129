"""The inputs that PyTorch tests its own modules with."""

import pytest
import torch
import unpad.torch
from torch import nn
from torch.testing import assert_close
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_leaves
from twins import assert_alike

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
NAMES = ["LSTM", "GRU", "RNN", "LSTMCell", "GRUCell", "RNNCell", "Embedding"]


def generated(name, function):
    info = next(info for info in module_db if info.module_cls is getattr(nn, name))
    return getattr(info, function)(info, device="cpu", dtype=torch.float64, requires_grad=True, training=True)


def floats(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor) and leaf.is_floating_point()]


def build(package, name, case):
    torch.manual_seed(0)
    return getattr(package, name)(*case.constructor_input.args, **case.constructor_input.kwargs).double()


@pytest.mark.parametrize("name", [*NAMES[:-1], pytest.param(NAMES[-1], marks=pytest.mark.without_engine)])
def test_inputs(name):
    for case in generated(name, "module_inputs_func"):
        stock, ours, given = build(nn, name, case), build(unpad.torch, name, case), case.forward_input
        assert isinstance(ours, type(stock)) and repr(ours) == repr(stock)
        assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=0)
        assert_alike(lambda m, given=given: floats(m(*given.args, **given.kwargs)), stock, ours, *floats(given.args))


@pytest.mark.without_engine
@pytest.mark.parametrize("name", NAMES[:-1])
def test_errors(name):
    for case in generated(name, "module_error_inputs_func"):
        given = case.module_error_input.forward_input
        with pytest.raises(case.error_type, match=case.error_regex):
            build(unpad.torch, name, case.module_error_input)(*given.args, **given.kwargs)
