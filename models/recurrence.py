"""The operators over recurrent state. A pass only reads the state: the accepted rows are folded into it afterwards.

In torch, a pass must hold all the pending rows of its sequences, in order.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional

from foretree.kernels.layout import MAX_TAPS
from foretree.models.base import Cut, Norm, Projection, Rows, placeholder
from foretree.models.caches import Cache, Tail
from foretree.models.config import Config, UnsupportedModelError
from foretree.models.operators import node


class Mixer(nn.Module):
    """What a recurrent layer has in place of attention. It is made from the config."""

    caches: tuple[Cache, ...]
    out_proj: Projection

    def forward(self, x: Tensor, norm: Norm, caches: list[Tensor], rows: Rows) -> tuple[Tensor, list[Tensor]]:
        """The input of `out_proj`, from norm(x); and the caches."""
        raise NotImplementedError


class Convolution(nn.Module):
    """Causal and depthwise."""

    def __init__(self, config: Config, taps: str, default: int, channels: int, bias: bool) -> None:
        """`taps` names the setting."""
        super().__init__()
        self.tail = Tail(config.size(taps, default, most=MAX_TAPS), channels)
        if self.tail.taps < 2:
            raise UnsupportedModelError(f"{taps} = 1 is not supported")
        self.weight = placeholder(self.tail.taps, channels)
        self.bias = placeholder(channels) if bias else None

    def cuts(self) -> dict[str, Cut]:
        return {"weight": Cut("weight", (self.tail.channels, 1, self.tail.taps), lambda stored: stored[:, 0].T)}


def convolve(x: Tensor, convolution: Convolution, tail: Tensor, rows: Rows, gated: bool) -> tuple[Tensor, Tensor]:
    """silu(convolution) of x's leading columns; or, if `gated`, C * convolution(B * u) of its thirds B, C and u."""
    taps, channels = convolution.tail.taps, convolution.tail.channels
    if torch.onnx.is_in_onnx_export():
        inputs = [*_tree_inputs(x, tail, rows), convolution.weight, convolution.bias]
        outputs = [(torch.float32, (x.shape[0], channels)), (tail.dtype, tail.shape)]
        output, tail = node("Convolve", inputs, outputs, gated=int(gated))
        return output, tail
    inputs_of_rows = x[:, :channels] * x[:, 2 * channels :] if gated else x[:, :channels]
    weights, output = convolution.weight.float(), torch.empty_like(inputs_of_rows)
    for sequence, own, seen in _trees(rows):
        # The tail and then the rows, each with the place of the one before it.
        table, count = torch.cat([tail[sequence], inputs_of_rows[own]]), len(seen)
        parents = torch.where(seen.tril(-1), torch.arange(count), -1).amax(1)
        before, places = torch.cat([torch.arange(taps - 1) - 1, parents + taps - 1]), [torch.arange(count) + taps - 1]
        while len(places) < taps:
            places.insert(0, before[places[0]])
        output[own] = (table[torch.stack(places, 1)] * weights).sum(1)
    output = output if convolution.bias is None else output + convolution.bias
    return output * x[:, channels : 2 * channels] if gated else functional.silu(output), tail


def recur(
    x: Tensor, gates: Tensor, state: Tensor, rows: Rows, log_rates: Tensor, step_bias: Tensor, skip: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Mamba2 if it has a `skip`, and otherwise Gated DeltaNet. kernels/compute/recurrence.h has the formulas.

    x holds queries, keys and values. `gates` hold each head's step, and for DeltaNet then each head's beta.
    """
    _, heads, key_size, value_size = state.shape
    key_heads = (x.shape[1] - heads * value_size) // (2 * key_size)
    if torch.onnx.is_in_onnx_export():
        inputs = [*_tree_inputs(x, state, rows), gates, log_rates, step_bias, skip]
        outputs = [(torch.float32, (x.shape[0], heads * value_size)), (state.dtype, state.shape)]
        output, state = node("Recur", inputs, outputs, key_heads=key_heads, value_size=value_size)
        return output, state
    output = x.new_empty(len(x), heads, value_size)
    for sequence, own, seen in _trees(rows):
        both, values = x[own].tensor_split([2 * key_heads * key_size], dim=1)
        both, values = both.unflatten(1, (-1, key_size)), values.unflatten(1, (heads, -1)).transpose(0, 1)
        if skip is None:
            both = both * (both.square().sum(2, keepdim=True) + 1e-6).rsqrt()
        queries, keys = both.transpose(0, 1).repeat_interleave(heads // key_heads, dim=0).chunk(2)
        steps = functional.softplus(gates[own, :heads] + step_bias)
        # The logarithm of the decay from the committed state to each row, and the decay from each row to each.
        reach = (seen.float() @ (steps * -log_rates.exp())).T[:, :, None]
        decays = (reach - reach.mT).clamp(max=0).exp() * seen
        if skip is None:
            betas, queries = gates[own, heads:].sigmoid().T[:, :, None], queries * key_size**-0.5
            wanted = betas * (values - reach.exp() * (keys @ state[sequence]))
            overlaps = betas * decays * (keys @ keys.mT)
            changes = torch.linalg.solve_triangular(overlaps, wanted, upper=False, unitriangular=True)
        else:
            changes = steps.T[:, :, None] * values
        result = reach.exp() * (queries @ state[sequence]) + decays * (queries @ keys.mT) @ changes
        output[own] = (result if skip is None else result + skip[:, None, None] * values).transpose(0, 1)
    return output.flatten(1), state


def _tree_inputs(x: Tensor, cache: Tensor, rows: Rows) -> list[Tensor | None]:
    return [x, cache, rows.slots, rows.sequences, rows.lengths, rows.mask, rows.live]


def _trees(rows: Rows) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Each sequence, which rows are its own, and which of those each sees."""
    for sequence in rows.sequences.unique().tolist():
        own = rows.sequences == sequence
        yield sequence, own, rows.mask[own][:, : int(own.sum())]
