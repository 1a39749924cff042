"""The fused LSTM and GRU cells, which some programs call by name. The workspace holds what backward needs."""

import torch
from torch import Tensor

from vgpu._cuda.kernels.registry import kernel, wide


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return wide(gates) if bias is None else wide(gates) + bias


@kernel("_thnn_fused_lstm_cell")
def _lstm(
    from_input: Tensor, from_hidden: Tensor, memory: Tensor, bias: Tensor | None = None, other: Tensor | None = None
) -> tuple[Tensor, ...]:
    gates = _biased(from_input, bias) + _biased(from_hidden, other)
    admit, keep, candidate, emit = gates.chunk(4, 1)
    updated = keep.sigmoid_() * memory + admit.sigmoid_() * candidate.tanh_()
    return tuple(part.to(memory.dtype) for part in (emit.sigmoid_() * updated.tanh(), updated, gates))


@kernel("_thnn_fused_lstm_cell_backward_impl")
def _lstm_backward(
    to_hidden: Tensor | None, to_updated: Tensor | None, memory: Tensor, updated: Tensor, gates: Tensor, biased: bool
) -> tuple[Tensor | None, ...]:
    admit, keep, candidate, emit = wide(gates).chunk(4, 1)
    squashed = wide(updated).tanh()
    to_hidden = torch.zeros_like(squashed) if to_hidden is None else to_hidden
    total = to_hidden * emit * (1 - squashed.square()) + (0 if to_updated is None else to_updated)
    parts = (
        total * candidate * admit * (1 - admit),
        total * memory * keep * (1 - keep),
        total * admit * (1 - candidate.square()),
        to_hidden * squashed * emit * (1 - emit),
    )
    to_gates = torch.cat(parts, 1).to(memory.dtype)
    return to_gates, (total * keep).to(memory.dtype), to_gates.sum(0) if biased else None


@kernel("_thnn_fused_gru_cell")
def _gru(
    from_input: Tensor, from_hidden: Tensor, hidden: Tensor, bias: Tensor | None = None, other: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    x, h = _biased(from_input, bias).chunk(3, 1), _biased(from_hidden, other).chunk(3, 1)
    reset, keep = (x[0] + h[0]).sigmoid_(), (x[1] + h[1]).sigmoid_()
    candidate = (x[2] + reset * h[2]).tanh_()
    workspace = torch.cat([reset, keep, candidate, wide(hidden), h[2]], 1)
    return (candidate + keep * (hidden - candidate)).to(hidden.dtype), workspace.to(hidden.dtype)


@kernel("_thnn_fused_gru_cell_backward")
def _gru_backward(gradient: Tensor, workspace: Tensor, biased: bool) -> tuple[Tensor | None, ...]:
    reset, keep, candidate, hidden, from_hidden = wide(workspace).chunk(5, 1)
    to_candidate = gradient * (1 - keep) * (1 - candidate.square())
    shared = [to_candidate * from_hidden * reset * (1 - reset), gradient * (hidden - candidate) * keep * (1 - keep)]
    gates = [torch.cat([*shared, last], 1).to(gradient.dtype) for last in (to_candidate, to_candidate * reset)]
    return *gates, (gradient * keep).to(gradient.dtype), *(part.sum(0) if biased else None for part in gates)
