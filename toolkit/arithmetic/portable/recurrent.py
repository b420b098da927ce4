"""LSTMs, GRUs and plain recurrent networks, step by step. A GPU would fuse each step, or the whole network."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import dropout, linear

from toolkit.arithmetic.portable.table import Takes, kernel

# The hidden values and, for an LSTM, the cell's.
State = Sequence[Tensor]
# From the projected input, the projected hidden values and the state, to the next state.
Cell = Callable[[Tensor, Tensor, State], State]


def _lstm(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    entering, forgetting, candidate, leaving = (from_input + from_hidden).chunk(4, -1)
    memory = forgetting.sigmoid() * state[1] + entering.sigmoid() * candidate.tanh()
    return leaving.sigmoid() * memory.tanh(), memory


def _gru(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    gated = 2 * state[0].shape[-1]
    reset, update = (from_input[..., :gated] + from_hidden[..., :gated]).sigmoid().chunk(2, -1)
    candidate = (from_input[..., gated:] + reset * from_hidden[..., gated:]).tanh()
    return [candidate + update * (state[0] - candidate)]


_CELLS: dict[str, Cell] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda from_input, from_hidden, state: [(from_input + from_hidden).tanh()],
    "rnn_relu": lambda from_input, from_hidden, state: [(from_input + from_hidden).relu()],
}


def _step(
    cell: Cell, x: Tensor, state: Tensor | State, input_weight: Tensor, hidden_weight: Tensor, *biases: Tensor
) -> Any:
    input_bias, hidden_bias = (*biases, None, None)[:2]
    state = _listed(state)
    state = cell(linear(x, input_weight, input_bias), linear(state[0], hidden_weight, hidden_bias), state)
    return tuple(state) if len(state) > 1 else state[0]


def _padded(cell: Cell, x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    *settings, is_batch_first = rest
    steps = x.transpose(0, 1) if is_batch_first else x
    outputs, *state = _network(cell, steps.flatten(0, 1), [steps.shape[1]] * len(steps), *settings)
    outputs = outputs.unflatten(0, steps.shape[:2])
    return outputs.transpose(0, 1) if is_batch_first else outputs, *state


def _packed(cell: Cell, rows: Tensor, counts: Tensor, *settings: Any) -> tuple[Tensor, ...]:
    return _network(cell, rows, counts.tolist(), *settings)


def _network(
    cell: Cell,
    rows: Tensor,
    counts: list[int],
    first_state: Tensor | State,
    parameters: list[Tensor],
    has_biases: bool,
    layers: int,
    dropout_chance: float,
    is_training: bool,
    is_bidirectional: bool,
) -> tuple[Tensor, ...]:
    """`rows` has `counts[t]` rows for step t, one for each sequence that still goes on."""
    directions, last_states = 1 + is_bidirectional, []
    each = len(parameters) // (layers * directions)
    for layer in range(layers):
        rows, outputs = dropout(rows, dropout_chance, is_training and layer > 0), []
        for number in range(layer * directions, (layer + 1) * directions):
            own: list[Any] = parameters[number * each : (number + 1) * each]
            own = own if has_biases else [*own[:2], None, None, *own[2:]]
            state = [part[number] for part in _listed(first_state)]
            output, last_state = _sweep(cell, rows, counts, state, bool(number % directions), *own)
            outputs.append(output)
            last_states.append(last_state)
        rows = torch.cat(outputs, 1)
    return rows, *map(torch.stack, zip(*last_states, strict=True))


def _sweep(
    cell: Cell,
    rows: Tensor,
    counts: list[int],
    state: State,
    is_backwards: bool,
    input_weight: Tensor,
    hidden_weight: Tensor,
    input_bias: Tensor | None,
    hidden_bias: Tensor | None,
    projection: Tensor | None = None,
) -> tuple[Tensor, State]:
    order, outputs = -1 if is_backwards else 1, []
    for from_input in linear(rows, input_weight, input_bias).split(counts)[::order]:
        count = len(from_input)
        going = [part[:count] for part in state]
        hidden, *memory = cell(from_input, linear(going[0], hidden_weight, hidden_bias), going)
        outputs.append(hidden if projection is None else linear(hidden, projection))
        state = [torch.cat([new, old[count:]]) for new, old in zip([outputs[-1], *memory], state, strict=True)]
    return torch.cat(outputs[::order]), state


def _listed(state: Tensor | State) -> State:
    return [state] if isinstance(state, Tensor) else state


for _name, _cell in _CELLS.items():
    kernel(f"{_name}_cell", Takes.GRAPH)(partial(_step, _cell))
    kernel(f"{_name}.input", Takes.GRAPH)(partial(_padded, _cell))
    kernel(f"{_name}.data", Takes.GRAPH)(partial(_packed, _cell))
