"""The layers' calls as TorchScript compiles them: PyTorch's kernels, behind methods with exact types."""

# TorchScript infers the type of `self`, whose attributes are those of `nn.RNNBase`.
# mypy: disable-error-code="attr-defined"

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from ._call import check_state, with_batch_axis, without_batch_axis


class _Scripts:
    """A state is a list here: `[h]`, `[h, c]` or empty. The prefix keeps these names apart from a subclass's."""

    def _unpad_checked_state(self, x: Tensor, batch: int, given: list[Tensor]) -> list[Tensor]:
        if x.size(-1) != self.input_size:
            raise RuntimeError(f"the input has {x.size(-1)} features, but input_size is {self.input_size}.")
        count = self.num_layers * (2 if self.bidirectional else 1)
        widths = [self.proj_size if self.proj_size > 0 else self.hidden_size, self.hidden_size]
        check_state(given, [count, batch], widths)
        if len(given) > 0:
            return given
        return [x.new_zeros(count, batch, width) for width in widths[: 2 if self.mode == "LSTM" else 1]]

    def _unpad_kernel(self, x: Tensor, sizes: Tensor | None, state: list[Tensor]) -> list[Tensor]:
        """The output and then the state. `x` is packed by `sizes`, or else time first."""
        options = (self._flat_weights, self.bias, self.num_layers, self.dropout, self.training, self.bidirectional)
        if self.mode == "LSTM":
            y, h, c = torch.lstm(x, state, *options, False) if sizes is None else torch.lstm(x, sizes, state, *options)
            return [y, h, c]
        h = state[0]
        if self.mode == "GRU":
            y, h = torch.gru(x, h, *options, False) if sizes is None else torch.gru(x, sizes, h, *options)
        elif self.mode == "RNN_TANH":
            y, h = torch.rnn_tanh(x, h, *options, False) if sizes is None else torch.rnn_tanh(x, sizes, h, *options)
        else:
            y, h = torch.rnn_relu(x, h, *options, False) if sizes is None else torch.rnn_relu(x, sizes, h, *options)
        return [y, h]

    def _unpad_packed(self, input: PackedSequence, given: list[Tensor]) -> tuple[PackedSequence, list[Tensor]]:
        x, sizes, order, inverse = input
        state = self._unpad_checked_state(x, int(sizes[0]), given)
        if order is not None:
            if order.size(0) != int(sizes[0]):
                raise RuntimeError("a scripted layer cannot take a sequence of length 0.")
            state = [part.index_select(1, order) for part in state]
        results = self._unpad_kernel(x, sizes, state)
        state = results[1:]
        if inverse is not None:
            state = [part.index_select(1, inverse) for part in state]
        return PackedSequence(results[0], sizes, order, inverse), state

    def _unpad_padded(self, input: Tensor, given: list[Tensor], lengths: Tensor | None) -> tuple[Tensor, list[Tensor]]:
        is_unbatched = input.dim() == 2
        if is_unbatched:
            x, given = with_batch_axis([input])[0], with_batch_axis(given)
        else:
            x = input.transpose(0, 1) if self.batch_first else input
        if lengths is None:
            results = self._unpad_kernel(x, None, self._unpad_checked_state(x, x.size(1), given))
            y, state = results[0], results[1:]
        else:
            output, state = self._unpad_packed(pack_padded_sequence(x, lengths.reshape(-1).cpu(), False, False), given)
            y = pad_packed_sequence(output, False, 0.0, x.size(0))[0]
        if is_unbatched:
            return without_batch_axis([y])[0], without_batch_axis(state)
        return y.transpose(0, 1) if self.batch_first else y, state


class ScriptsOne(_Scripts):
    """For a layer whose state is `h`."""

    @torch.jit.export
    def _script_padded(
        self, input: Tensor, hx: Tensor | None = None, lengths: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        y, state = self._unpad_padded(input, [] if hx is None else [hx], lengths)
        return y, state[0]

    @torch.jit.export
    def _script_packed(self, input: PackedSequence, hx: Tensor | None = None) -> tuple[PackedSequence, Tensor]:
        y, state = self._unpad_packed(input, [] if hx is None else [hx])
        return y, state[0]


class ScriptsPair(_Scripts):
    """For a layer whose state is `(h, c)`."""

    @torch.jit.export
    def _script_padded(
        self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None, lengths: Tensor | None = None
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        y, state = self._unpad_padded(input, [] if hx is None else [hx[0], hx[1]], lengths)
        return y, (state[0], state[1])

    @torch.jit.export
    def _script_packed(
        self, input: PackedSequence, hx: tuple[Tensor, Tensor] | None = None
    ) -> tuple[PackedSequence, tuple[Tensor, Tensor]]:
        y, state = self._unpad_packed(input, [] if hx is None else [hx[0], hx[1]])
        return y, (state[0], state[1])
