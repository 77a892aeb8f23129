"""Packing and masks as standard operations of PyTorch's, which ONNX, `vmap` and every device have.

A move is a table of *places*: for each row of the result, 1 + the row that it comes from, or 0 for padding.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ._call import Call


def _take(rows: Tensor, places: Tensor, padding_value: float = 0.0) -> Tensor:
    return torch.cat([rows.new_full((1, *rows.shape[1:]), padding_value), rows])[places.to(rows.device)]


def _inverse(places: Tensor, rows: int) -> Tensor:
    """`[rows]`: the move that brings the rows back."""
    numbers = torch.arange(places.numel(), device=places.device) + 1
    return places.new_zeros(rows + 1).scatter(0, places.flatten(), numbers)[1:]


def _packed_places(batch_sizes: Tensor, order: Tensor | None, steps: int) -> tuple[Tensor, Tensor]:
    """`[steps, batch]`, and the lengths."""
    if order is None:
        batch = batch_sizes[:1].sum().item()
        ranks = torch.arange(batch, device=batch_sizes.device)
    else:
        ranks, batch_sizes = order.argsort(), batch_sizes.to(order.device)
    lengths = (batch_sizes > ranks[:, None]).sum(1)
    starts = torch.cat([batch_sizes.new_zeros(1), batch_sizes.cumsum(0)])
    time = torch.arange(steps, device=ranks.device)[:, None]
    is_real = (time < lengths).long()
    return (starts[time * is_real] + ranks + 1) * is_real, lengths


def pack(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The fields of a `PackedSequence`. The indices stay where the lengths are."""
    x = x.transpose(0, 1) if batch_first else x
    steps, batch = x.shape[:2]
    # Keys that all differ make any sort stable.
    order = (torch.arange(batch, device=lengths.device) - lengths * batch).argsort()
    is_real = torch.arange(steps, device=lengths.device)[:, None] < lengths[order]
    counts, tokens = is_real.sum(1), is_real.nonzero()
    rows = tokens[:, 0] * batch + order[tokens[:, 1]]
    return x.flatten(0, 1)[rows.to(x.device)], counts[counts.nonzero()[:, 0]], order, order.argsort()


def pad(
    data: Tensor, batch_sizes: Tensor, order: Tensor | None, batch_first: bool, padding_value: float, steps: int
) -> tuple[Tensor, Tensor]:
    """A packed batch, padded to `steps`, and its lengths."""
    places, lengths = _packed_places(batch_sizes, order, steps)
    return _take(data, places.t() if batch_first else places, padding_value), lengths


def by_lengths(call: Call, run: Callable[[Call], list[Tensor]]) -> list[Tensor]:
    """Has `run` take a packed, jagged or masked `call` as one that is padded on the right, time first."""
    x = call.x
    rows = x.flatten(0, -2)
    if call.packed is not None:
        places, lengths = _packed_places(
            call.packed.batch_sizes, sorted_indices(call.packed), call.packed.batch_sizes.size(0)
        )
    elif call.offsets is not None:
        lengths = call.offsets.diff() if call.lengths is None else torch.as_tensor(call.lengths)
        time = torch.arange(torch.cat([lengths, lengths.new_zeros(1)]).max().item(), device=lengths.device)[:, None]
        places = (call.offsets[:-1] + time + 1) * (time < lengths)
    else:
        assert call.mask is not None and not call.batch_first
        is_real, batch = (call.mask != 0).long(), x.size(1)
        back = ((is_real.cumsum(0) - 1) * batch + torch.arange(batch, device=is_real.device) + 1) * is_real
        places, lengths = _inverse(back, rows.size(0)).view_as(back), is_real.sum(0)
    reset = None if call.reset is None else _take(call.reset.flatten(), places)
    padded = call._replace(x=_take(rows, places), lengths=lengths, reset=reset, packed=None, offsets=None, mask=None)
    y, *state = run(padded)
    y = _take(y.flatten(0, 1), _inverse(places, rows.size(0)))
    return [y.view(*x.shape[:-1], y.size(-1)), *state]


def by_layer(call: Call, run: Callable[[Call], list[Tensor]]) -> list[Tensor]:
    """Has `run` take one layer of `call` at a time, with its dropout between them."""
    _, layers, directions = call.structure
    if layers == 1:
        return run(call._replace(dropout=0.0))
    x, each, finals = call.x, len(call.weights) // layers, []
    one = call._replace(structure=call.structure._replace(layers=1), dropout=0.0)
    for layer in range(layers):
        state = [part[layer * directions : (layer + 1) * directions] for part in call.state]
        x = torch.nn.functional.dropout(x, call.dropout) if layer and call.dropout else x
        x, *final = run(one._replace(weights=call.weights[layer * each : (layer + 1) * each], x=x, state=state))
        finals.append(final)
    return [x, *[torch.cat(parts) for parts in zip(*finals, strict=True)]]


def sorted_indices(sequence: PackedSequence) -> Tensor | None:
    """A batch that was built by hand may have only their inverse."""
    is_implied = sequence.sorted_indices is None and sequence.unsorted_indices is not None
    return sequence.unsorted_indices.argsort() if is_implied else sequence.sorted_indices  # type: ignore[union-attr]
