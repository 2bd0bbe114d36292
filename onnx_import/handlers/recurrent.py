"""RNN, GRU and LSTM: one loop over time, and a cell for each."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from tritonops.onnx_import.building.context import NodeContext
from tritonops.onnx_import.building.values import Value
from tritonops.onnx_import.errors import OnnxError
from tritonops.onnx_import.handlers.indexing import reverse_sequence
from tritonops.onnx_import.registry import lower

Activation = Callable[[Tensor], Tensor]
State = tuple[Tensor, ...]

# Each function, and the defaults of the alpha and beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[float | None, ...]]] = {
    "relu": (torch.relu, ()),
    "tanh": (torch.tanh, ()),
    "sigmoid": (torch.sigmoid, ()),
    "softsign": (F.softsign, ()),
    "softplus": (F.softplus, ()),
    "elu": (F.elu, (1.0,)),
    "leakyrelu": (F.leaky_relu, (0.01,)),
    "thresholdedrelu": (lambda x, alpha: torch.where(x >= alpha, x, 0), (1.0,)),
    "affine": (lambda x, alpha, beta: alpha * x + beta, (1.0, 0.0)),
    "scaledtanh": (lambda x, alpha, beta: alpha * torch.tanh(beta * x), (None, None)),
    "hardsigmoid": (lambda x, alpha, beta: (alpha * x + beta).clamp(0, 1), (0.2, 0.5)),
}
_DEFAULT_ACTIVATIONS = {"RNN": ["tanh"], "GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"]}


def _with_parameters(names: list[str], alphas: list[float], betas: list[float]) -> list[tuple[Any, ...]]:
    """Pair each activation with its parameters, which it takes from the front of the two lists."""
    pools, result = (iter(alphas), iter(betas)), []
    for name in map(str.lower, names):
        if name not in _ACTIVATIONS:
            raise OnnxError(f"the activation {name!r} is not supported")
        parameters = [next(pool, default) for pool, default in zip(pools, _ACTIVATIONS[name][1], strict=False)]
        if None in parameters:
            raise OnnxError(f"the activation {name!r} needs an alpha and a beta")
        result.append((name, *parameters))
    return result


@lower("RNN")
@lower("GRU")
@lower("LSTM")
def recurrent(
    ctx: NodeContext,
    *inputs: Value | None,
    activations: list[str] | None = None,
    activation_alpha: list[float] | None = None,
    activation_beta: list[float] | None = None,
    direction: Literal["forward", "reverse", "bidirectional"] = "forward",
    hidden_size: int = 0,
    layout: Literal[0, 1] = 0,
    clip: float | None = None,
    input_forget: int = 0,
    linear_before_reset: int = 0,
) -> list[fx.Node]:
    kind = ctx.node.op_type
    backward = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    defaults = _DEFAULT_ACTIVATIONS[kind]
    functions = _with_parameters(activations or defaults * len(backward), activation_alpha or [], activation_beta or [])
    if len(functions) < len(defaults) * len(backward):
        raise OnnxError(f"it needs {len(defaults)} activations for each direction, got {activations}")
    options = {"kind": kind, "backward": backward, "activations": functions, "batch_first": bool(layout), "clip": clip}
    return ctx.unpack(ctx.call(recur, *inputs, **options, variant=bool(input_forget or linear_before_reset)))


def _activation(name: str, parameters: list[float], clip: float | None) -> Activation:
    function = _ACTIVATIONS[name][0]
    return lambda x: function(x if clip is None else x.clamp(-clip, clip), *parameters)


def _rnn(x: Tensor, state: State, r: Tensor, bias: Tensor, acts: list[Activation], variant: bool, _: Any) -> State:
    return (acts[0](x + F.linear(state[0], r, bias)),)


def _gru(x: Tensor, state: State, r: Tensor, bias: Tensor, acts: list[Activation], variant: bool, _: Any) -> State:
    """Take one step of a GRU. `variant` is linear_before_reset."""
    h, gates = state[0], 2 * r.shape[1]
    update, reset = acts[0](x[:, :gates] + F.linear(h, r[:gates], bias[:gates])).chunk(2, -1)
    memory = reset * F.linear(h, r[gates:], bias[gates:]) if variant else F.linear(reset * h, r[gates:], bias[gates:])
    return ((1 - update) * acts[1](x[:, gates:] + memory) + update * h,)


def _lstm(x: Tensor, state: State, r: Tensor, bias: Tensor, acts: list[Activation], variant: bool, peep: Any) -> State:
    """Take one step of an LSTM. `variant` is input_forget, which couples the two gates."""
    h, c = state
    i, o, f, new = (x + F.linear(h, r, bias)).chunk(4, -1)
    if peep is not None:
        i, f = i + peep[0] * c, f + peep[2] * c
    i = acts[0](i)
    c = (1 - i if variant else acts[0](f)) * c + i * acts[1](new)
    return acts[0](o if peep is None else o + peep[1] * c) * acts[2](c), c


_CELLS = {"RNN": _rnn, "GRU": _gru, "LSTM": _lstm}


def recur(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    kind: str,
    backward: list[bool],
    activations: list[tuple[Any, ...]],
    batch_first: bool,
    clip: float | None,
    variant: bool,
) -> tuple[Tensor, ...]:
    """Return every step's output, and the last state. Past its length a sequence gives zeros and keeps its state."""
    time_axis, each = int(batch_first), len(_DEFAULT_ACTIVATIONS[kind])
    x = x.transpose(0, time_axis)
    bias = w.new_zeros(w.shape[0], 2 * w.shape[1]) if bias is None else bias
    zeros = x.new_zeros(len(backward), x.shape[1], r.shape[2])
    initial = [zeros if s is None else s.transpose(0, time_axis) for s in (initial_h, initial_c)][
        : 1 + (kind == "LSTM")
    ]
    results = []
    for d, back in enumerate(backward):
        # The clip bounds the gates' inputs, not the cell state that LSTM's third activation takes.
        specs = activations[d * each : (d + 1) * each]
        acts = [_activation(name, rest, clip if i < 2 else None) for i, (name, *rest) in enumerate(specs)]
        input_bias, state_bias = bias[d].chunk(2)
        peep = None if peepholes is None else peepholes[d].chunk(3)
        state, outputs = tuple(s[d] for s in initial), []
        for step, projected in enumerate(F.linear(_reversed(x, lengths) if back else x, w[d], input_bias).unbind()):
            new = _CELLS[kind](projected, state, r[d], state_bias, acts, variant, peep)
            if lengths is None:
                state = new
                outputs.append(new[0])
            else:
                alive = (step < lengths).unsqueeze(1)
                state = tuple(torch.where(alive, after, before) for after, before in zip(new, state, strict=True))
                outputs.append(torch.where(alive, new[0], 0))
        y = torch.stack(outputs) if outputs else zeros[:0]
        if lengths is not None:  # the specification is silent on an empty sequence; onnxruntime gives zeros
            state = tuple(torch.where(lengths.unsqueeze(1) > 0, s, 0) for s in state)
        results.append((_reversed(y, lengths) if back else y, *state))
    y, *last = (torch.stack(parts, -3) for parts in zip(*results, strict=True))
    return y.permute(2, 0, 1, 3) if batch_first else y, *(s.transpose(0, time_axis) for s in last)


def _reversed(x: Tensor, lengths: Tensor | None) -> Tensor:
    return x.flip(0) if lengths is None else reverse_sequence(x, lengths)
