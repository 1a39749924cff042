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
    input_gate, forget_gate, candidate, output_gate = gates.chunk(4, 1)
    updated = forget_gate.sigmoid_() * memory + input_gate.sigmoid_() * candidate.tanh_()
    return tuple(part.to(memory.dtype) for part in (output_gate.sigmoid_() * updated.tanh(), updated, gates))


@kernel("_thnn_fused_lstm_cell_backward_impl")
def _lstm_backward(
    to_hidden: Tensor | None, to_updated: Tensor | None, memory: Tensor, updated: Tensor, gates: Tensor, biased: bool
) -> tuple[Tensor | None, ...]:
    input_gate, forget_gate, candidate, output_gate = wide(gates).chunk(4, 1)
    squashed = wide(updated).tanh()
    to_hidden = torch.zeros_like(squashed) if to_hidden is None else to_hidden
    total = to_hidden * output_gate * (1 - squashed.square()) + (0 if to_updated is None else to_updated)
    parts = (
        total * candidate * input_gate * (1 - input_gate),
        total * memory * forget_gate * (1 - forget_gate),
        total * input_gate * (1 - candidate.square()),
        to_hidden * squashed * output_gate * (1 - output_gate),
    )
    to_gates = torch.cat(parts, 1).to(memory.dtype)
    return to_gates, (total * forget_gate).to(memory.dtype), to_gates.sum(0) if biased else None


@kernel("_thnn_fused_gru_cell")
def _gru(
    from_input: Tensor, from_hidden: Tensor, hidden: Tensor, bias: Tensor | None = None, other: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    x, h = _biased(from_input, bias).chunk(3, 1), _biased(from_hidden, other).chunk(3, 1)
    reset, update = (x[0] + h[0]).sigmoid_(), (x[1] + h[1]).sigmoid_()
    candidate = (x[2] + reset * h[2]).tanh_()
    workspace = torch.cat([reset, update, candidate, wide(hidden), h[2]], 1)
    return (candidate + update * (hidden - candidate)).to(hidden.dtype), workspace.to(hidden.dtype)


@kernel("_thnn_fused_gru_cell_backward")
def _gru_backward(gradient: Tensor, workspace: Tensor, biased: bool) -> tuple[Tensor | None, ...]:
    reset, update, candidate, hidden, from_hidden = wide(workspace).chunk(5, 1)
    to_candidate = gradient * (1 - update) * (1 - candidate.square())
    shared = [
        to_candidate * from_hidden * reset * (1 - reset),
        gradient * (hidden - candidate) * update * (1 - update),
    ]
    gates = [torch.cat([*shared, last], 1).to(gradient.dtype) for last in (to_candidate, to_candidate * reset)]
    return *gates, (gradient * update).to(gradient.dtype), *(part.sum(0) if biased else None for part in gates)
