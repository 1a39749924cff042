"""Recurrent layers, in the CPU's order of arithmetic.

Off the CPU, torch's own composites call fused cells that have no CPU kernel, and multiply the input step by
step, which rounds differently. These versions run above autograd, so they need no backward of their own.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

_State = tuple[Tensor, ...]
_Wrap = Callable[[Tensor], Tensor]


class _Weights(NamedTuple):
    input: Tensor
    hidden: Tensor
    input_bias: Tensor | None = None
    hidden_bias: Tensor | None = None
    projection: Tensor | None = None


# Each takes the input's and the hidden state's contributions to the gates. The kernels' rounding depends on
# whether they work in place on a strided chunk, so the in-place calls matter.
_Cell = Callable[[Tensor, Tensor, _State], _State]


def _elman(activation: Callable[[Tensor], Tensor], from_input: Tensor, from_hidden: Tensor, _: _State) -> _State:
    return (activation(from_hidden.add_(from_input)),)


def _lstm(from_input: Tensor, from_hidden: Tensor, state: _State) -> _State:
    input_gate, forget_gate, candidate, output_gate = from_hidden.add_(from_input).unsafe_chunk(4, 1)
    input_gate.sigmoid_(), forget_gate.sigmoid_(), candidate.tanh_(), output_gate.sigmoid_()
    memory = (forget_gate * state[1]).add_(input_gate * candidate)
    return output_gate * memory.tanh(), memory


def _gru(from_input: Tensor, from_hidden: Tensor, state: _State) -> _State:
    x, h = from_input.unsafe_chunk(3, 1), from_hidden.unsafe_chunk(3, 1)
    reset, update = (h[gate].add_(x[gate]).sigmoid_() for gate in (0, 1))
    candidate = (x[2] + h[2].mul_(reset)).tanh_()
    return ((state[0] - candidate).mul_(update).add_(candidate),)


def _scan(
    cell: _Cell, input: Tensor, batch_sizes: list[int] | None, initial: _State, weights: _Weights, reverse: bool
) -> tuple[Tensor, _State]:
    """One direction of one layer. In a packed batch, rows leave as their sequences end, or join in reverse."""
    projected = linear(input, weights.input, weights.input_bias)
    steps = list(projected.unbind() if batch_sizes is None else projected.split(batch_sizes))
    if not steps:
        raise RuntimeError("Expected sequence length to be larger than 0 in RNN")
    state, outputs = initial, []
    if reverse and batch_sizes:
        state = _rows(initial, 0, batch_sizes[-1])
    ended: list[_State] = []
    for step in reversed(steps) if reverse else steps:
        had, has = state[0].size(0), step.size(0)
        if batch_sizes and has < had:
            ended.insert(0, _rows(state, has, had))
            state = _rows(state, 0, has)
        elif batch_sizes and has > had:
            state = _join([state, _rows(initial, had, has)], torch.cat)
        state = cell(step, linear(state[0], weights.hidden, weights.hidden_bias), state)
        if weights.projection is not None:
            state = (state[0] @ weights.projection.t(), *state[1:])
        outputs.append(state[0])
    if reverse:
        outputs.reverse()
    if batch_sizes is None:
        return torch.stack(outputs), state
    return torch.cat(outputs), _join([state, *ended], torch.cat)


def _rows(state: _State, start: int, stop: int) -> _State:
    return tuple(part[start:stop] for part in state)


def _join(states: Sequence[_State], join: Callable[[list[Tensor]], Tensor]) -> _State:
    return tuple(join(list(parts)) for parts in zip(*states, strict=True))


def _suits_onednn(cell: _Cell, input: Tensor, weights: _Weights) -> bool:
    usable = bool(torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled)
    return (
        usable and cell is _lstm and weights.projection is None and input.dtype == torch.float32 and input.numel() > 0
    )


def _scan_with_onednn(
    input: Tensor, initial: _State, weights: _Weights, reverse: bool, train: bool
) -> tuple[Tensor, _State]:
    has_biases = weights.input_bias is not None
    biases = weights[2:4] if has_biases else (torch.zeros_like(weights.input), torch.zeros_like(weights.hidden))
    hidden, memory = (part.contiguous() for part in initial)
    output, hidden, memory, _ = torch.ops.aten.mkldnn_rnn_layer(
        *(input.contiguous(), weights.input, weights.hidden, *biases, hidden, memory),
        reverse=reverse,
        batch_sizes=[],
        mode=2,  # LSTM
        hidden_size=hidden.size(-1),
        num_layers=1,
        has_biases=has_biases,
        bidirectional=False,
        batch_first=False,
        train=train,
    )
    return output, (hidden, memory)


def _layers(
    cell: _Cell,
    after_onednn: _Wrap,
    input: Tensor,
    batch_sizes: Tensor | None,
    hx: Tensor | list[Tensor],
    params: list[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
) -> tuple[Tensor, ...]:
    parts = [hx] if isinstance(hx, Tensor) else hx
    if torch.is_autocast_enabled(input.device.type):  # as cuDNN's layers are
        dtype = torch.get_autocast_dtype(input.device.type)
        (input,), parts, params = (
            [tensor if tensor.dtype == torch.float64 else tensor.to(dtype) for tensor in group]
            for group in ([input], parts, params)
        )
    directions = (False, True) if bidirectional else (False,)
    count = num_layers * len(directions)
    if len(params) % count or any(part.size(0) != count for part in parts):
        raise RuntimeError(f"Expected hidden states and weights for {count} layers and directions in RNN")
    each, lengths = len(params) // count, None if batch_sizes is None else batch_sizes.tolist()
    initial = list(zip(*(part.unbind() for part in parts), strict=True))
    final: list[_State] = []
    for layer in range(num_layers):
        if layer and train and dropout:
            input = torch.dropout(input, dropout, True)
        outputs = []
        for reverse in directions:
            own = params[len(final) * each :][:each]
            weights = _Weights(*own) if has_biases else _Weights(own[0], own[1], None, None, *own[2:])
            if lengths is None and _suits_onednn(cell, input, weights):
                output, state = _scan_with_onednn(input, initial[len(final)], weights, reverse, train)
                output = after_onednn(output)
            else:
                output, state = _scan(cell, input, lengths, initial[len(final)], weights, reverse)
            outputs.append(output)
            final.append(state)
        input = torch.cat(outputs, -1) if bidirectional else outputs[0]
    return input, *_join(final, torch.stack)


def _padded_layers(cell: _Cell, after_onednn: _Wrap, input: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    *shared, batch_first = arguments
    output, *final = _layers(cell, after_onednn, input.transpose(0, 1) if batch_first else input, None, *shared)
    return output.transpose(0, 1) if batch_first else output, *final


def _single_step(cell: _Cell, input: Tensor, hx: Tensor | list[Tensor], *parameters: Tensor) -> Tensor | _State:
    state, weights = (hx,) if isinstance(hx, Tensor) else tuple(hx), _Weights(*parameters)
    if input.size(1) != weights.input.size(1):
        raise RuntimeError(f"input has inconsistent input_size: got {input.size(1)} expected {weights.input.size(1)}")
    for number, part in enumerate(state):
        if part.size(0) != input.size(0):
            raise RuntimeError(
                f"Input batch size {input.size(0)} doesn't match hidden{number} batch size {part.size(0)}"
            )
        if part.size(1) != (expected := weights.hidden.size(1)):
            raise RuntimeError(f"hidden{number} has inconsistent hidden_size: got {part.size(1)}, expected {expected}")
    from_input = linear(input, weights.input, weights.input_bias)
    state = cell(from_input, linear(state[0], weights.hidden, weights.hidden_bias), state)
    return state[0] if isinstance(hx, Tensor) else state


def kernels(after_onednn: _Wrap = lambda output: output) -> dict[str, Callable[..., Any]]:
    cells: dict[str, _Cell] = {
        "lstm": _lstm,
        "gru": _gru,
        "rnn_tanh": partial(_elman, torch.tanh),
        "rnn_relu": partial(_elman, torch.relu),
    }
    return {
        **{f"{name}.input": partial(_padded_layers, cell, after_onednn) for name, cell in cells.items()},
        **{f"{name}.data": partial(_layers, cell, after_onednn) for name, cell in cells.items()},
        **{f"{name}_cell": partial(_single_step, cells[name]) for name in ("lstm", "gru")},
    }
