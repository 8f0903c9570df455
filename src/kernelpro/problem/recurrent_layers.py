"""`nn.LSTM`, `nn.GRU` and `nn.RNN` stay whole in a graph: shape propagation would walk every time step."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from kernelpro.problem.graph import Op, Uncapturable
from kernelpro.problem.model_settings import DEFERRED, Reads
from kernelpro.problem.recorder import Recorder

STOCK_RECURRENT = (torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN)


def record_recurrent_layer(
    recorder: Recorder, reads: Reads, text: str, read: Callable[[str, Any], Any], input: torch.Tensor, hx: Any = None
) -> Any:
    """`text` is how the forward reaches the layer. `read` gives the stand-in for one of its attributes."""
    state = SimpleNamespace(**object.__getattribute__(reads.owner, "__dict__"))
    if torch.is_autocast_enabled(input.device.type):
        raise Uncapturable(f"{recorder.line()}: autocast may change what {text} does inside")
    reads.attributes |= dict.fromkeys(("mode", "bidirectional", "batch_first"), DEFERRED)
    with _disable_current_modes(), torch._C.DisableTorchFunction(), recorder.fake_mode:
        directions, width = 1 + state.bidirectional, state.proj_size or state.hidden_size
        batch = input.shape[:1] if state.batch_first else input.shape[1:2]
        lead = (directions * state.num_layers, *batch[: input.ndim - 2])
        shapes = [(*input.shape[:-1], directions * width), (*lead, width)]
        shapes += [(*lead, state.hidden_size)] if state.mode == "LSTM" else []
        given = [leaf for leaf in tree_leaves(hx) if leaf is not None]
        if input.shape[-1] != state.input_size or any(x.shape != s for x, s in zip(given, shapes[1:], strict=False)):
            raise RuntimeError(f"{text} was given inputs or states of the wrong size")
        output, *last = (input.new_empty(shape) for shape in shapes)
        if state.batch_first and input.ndim == 3:  # PyTorch transposes it
            output = torch.empty_like(output.transpose(0, 1), memory_format=torch.contiguous_format).transpose(0, 1)
        hidden = tuple(map(recorder.value, given))
        arguments = {"layer": text, "input": recorder.value(input), "hx": hidden}
        results = tuple(map(recorder.declare, (output, *last)))
        weights = {name: read(name, weight) for name, weight in state._parameters.items()}
        reads.attributes["_parameters"] = DEFERRED
        drops = state.num_layers > 1 and state.dropout
        is_plain = type(reads.owner) in STOCK_RECURRENT and list(weights) == state._flat_weights_names
        is_plain = is_plain and not state.proj_size and not (drops and state.training)
        reads.attributes |= dict.fromkeys(("dropout", "training")[: is_plain * (1 + bool(drops))], DEFERRED)
        arguments |= {"mode": state.mode, "batch_first": state.batch_first, "directions": directions}
        arguments["weights"] = tuple(map(recorder.value, weights.values())) if is_plain else ()
        arguments["has_biases"] = state.bias
    recorder.ops.append(Op("module", arguments, results, line=recorder.line()))
    return output, tuple(last) if state.mode == "LSTM" else last[0]
