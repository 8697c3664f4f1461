"""The operators that models are written in. A trace records each as one node; otherwise torch computes it."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import handle_torch_function, has_torch_function

from foretree.models.base import Dimensions, Norm, Projection, RelativeBias, Rows

DOMAIN = "foretree"
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "sigmoid": torch.sigmoid,
    "silu": functional.silu,
    "gelu": functools.partial(functional.gelu, approximate="tanh"),
    "exact_gelu": functional.gelu,
    "relu": functional.relu,
}


def node(
    name: str,
    inputs: Sequence[Tensor | None],
    outputs: Sequence[tuple[torch.dtype, Sequence[int]]],
    **attributes: float | str,
) -> Sequence[Tensor]:
    """Record one of our operators in the trace."""
    dtypes, shapes = zip(*outputs, strict=True)
    return torch.onnx.ops.symbolic_multi_out(
        f"{DOMAIN}::{name}", inputs, dict(attributes), dtypes=dtypes, shapes=shapes, version=1
    )


def embed(table: Projection, indices: Tensor, live: Tensor, scale: float = 1.0, exact: bool = False) -> Tensor:
    """An `exact` table is never quantized."""
    if torch.onnx.is_in_onnx_export():
        shape = indices.shape[0], table.weight.shape[1]
        return node("Embed", [indices, live, table.weight], [(torch.float32, shape)], scale=scale, exact=int(exact))[0]
    return functional.embedding(indices, table.weight) * scale


def _norm_attributes(norm: Norm | None) -> dict[str, float | str]:
    if norm is None:
        return {"norm": "none", "epsilon": 0.0, "offset": 0.0}
    return {"norm": norm.kind, "epsilon": norm.epsilon, "offset": norm.offset}


def _normalised(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    if norm.kind == "layer":
        return functional.layer_norm(x, x.shape[-1:], norm.weight, norm.bias, norm.epsilon)
    x = functional.rms_norm(x, x.shape[-1:], norm.weight + norm.offset, norm.epsilon)
    return x if norm.bias is None else x + norm.bias


def add_norm(
    residual: Tensor | None,
    x: Tensor,
    live: Tensor,
    norm: Norm | None = None,
    picks: Tensor | None = None,
    gelu: bool = False,
    scale: Tensor | None = None,
) -> Tensor:
    """The picked rows of the residual, plus norm(x), or its GELU in the exact form; all times `scale`."""
    if torch.onnx.is_in_onnx_export():
        inputs = [x, residual, live, picks, norm.weight if norm else None, norm.bias if norm else None, scale]
        return node("AddNorm", inputs, [(torch.float32, x.shape)], gelu=int(gelu), **_norm_attributes(norm))[0]
    x = functional.gelu(_normalised(x, norm)) if gelu else _normalised(x, norm)
    x = x if residual is None else (residual if picks is None else residual[picks]) + x
    return x if scale is None else x * scale


def normalise(x: Tensor, norm: Norm, live: Tensor, gelu: bool = False) -> Tensor:
    return add_norm(None, x, live, norm, gelu=gelu)


def gate(
    x: Tensor,
    gates: Tensor,
    live: Tensor,
    activation: str,
    *,
    first: int = 0,
    group: int = 0,
    norm: Norm | None = None,
    norms_first: bool = True,
) -> Tensor:
    """x * activation(the columns of `gates` from `first` on), which may be one for each `group` of x's.

    An RMS norm takes each group apart, before the product or after. By default, a group is of the norm's size.
    """
    size = x.shape[1]
    group, one_for_group = group or (norm.size if norm else size), gates.shape[1] - first < size
    if torch.onnx.is_in_onnx_export():
        settings = {"first": first, "group": group, "one_for_group": int(one_for_group), "size": size}
        settings |= {"norms_first": int(norms_first)}
        inputs, epsilon = [x, gates, live, norm.weight if norm else None], norm.epsilon if norm else 0.0
        return node("Gate", inputs, [(torch.float32, x.shape)], activation=activation, epsilon=epsilon, **settings)[0]

    def normalised(x: Tensor, norm: Norm) -> Tensor:
        x = functional.rms_norm(x.unflatten(1, (-1, group)), [group], None, norm.epsilon).flatten(1)
        return x * norm.weight.repeat(size // norm.size)

    opening = ACTIVATIONS[activation](gates[:, first:])
    x = normalised(x, norm) if norm and norms_first else x
    x = x * (opening.repeat_interleave(group, dim=1) if one_for_group else opening)
    return normalised(x, norm) if norm and not norms_first else x


def project(x: Tensor, parts: Sequence[Projection], stream: Tensor | None) -> Tensor:
    """x times the parts, side by side. Calibration takes its place, and wants the `stream` that it will be added to."""
    if has_torch_function((x,)) and not parts[0].exact:
        return handle_torch_function(project, (x,), x, parts, stream)
    return torch.cat([functional.linear(x, part.weight, part.bias) for part in parts], dim=1)


def linear(
    x: Tensor,
    *parts: Projection,
    live: Tensor,
    picks: Tensor | None = None,
    norm: Norm | None = None,
    activation: str = "none",
    cap: float = 0.0,
    residual: Tensor | None = None,
    wanted: Tensor | None = None,
) -> Tensor:
    """residual + activation(norm(x) times the parts, side by side), for the picked rows of x and residual.

    "swiglu" and "geglu" gate the second half of the columns by the first; "gelu" is the tanh form.
    A `cap` stands for the activation cap * tanh(y / cap). A back end may skip the columns that are not `wanted`.
    """
    activation, scale = "softcap" if cap else activation, parts[0].scale
    if torch.onnx.is_in_onnx_export():
        outputs = sum(part.weight.shape[0] for part in parts) // (2 if activation.endswith("glu") else 1)
        weights = [part.weight for part in parts] + [part.bias for part in parts if part.bias is not None]
        return node(
            "Linear",
            [x, live, picks, residual, wanted, norm.weight if norm else None, norm.bias if norm else None, *weights],
            [(torch.float32, ((x if picks is None else picks).shape[0], outputs))],
            parts=len(parts),
            activation=activation,
            cap=cap,
            scale=scale,
            exact=int(parts[0].exact),
            **_norm_attributes(norm),
        )[0]
    picked = slice(None) if picks is None else picks
    stream = None if residual is None or activation != "none" else residual[picked] / scale
    y = project(_normalised(x[picked], norm), parts, stream)
    y = y if scale == 1 else y * scale
    if activation.endswith("glu"):
        gates, up = y.chunk(2, dim=1)
        y = ACTIVATIONS["silu" if activation == "swiglu" else "gelu"](gates) * up
    elif activation in ACTIVATIONS:
        y = ACTIVATIONS[activation](y)
    elif cap:
        y = cap * torch.tanh(y / cap)
    return y if residual is None else residual[picked] + y


def attention(
    qkv: Tensor,
    cache: Tensor,
    rope: Tensor | None,
    rows: Rows,
    sizes: Dimensions,
    *,
    scale: float,
    window: int = 0,
    cap: float = 0.0,
    norms: tuple[Norm, Norm] | None = None,
    norms_values: bool = False,
    query_scales: Tensor | None = None,
    bias: RelativeBias | None = None,
) -> tuple[Tensor, Tensor]:
    """Normalise queries and keys, rotate them by `rope` [positions, 2, pairs], store keys and values, and attend.

    A row sees what the mask allows; with a `window`, only that many of the latest. `cap` is a soft cap on scores.
    A norm spans one head, or all if it has gains for all. `query_scales` are by position. `qkv` may have more columns.
    """
    heads, kv_heads, size = sizes.heads, sizes.kv_heads, sizes.head_dim
    if torch.onnx.is_in_onnx_export():
        inputs = _cache_inputs(qkv, cache, rope, rows, *norms or (None, None))
        flags = {"norms_values": norms_values, "norms_all_heads": norms and norms[0].size != size}
        output, cache = node(
            "Attention",
            [*inputs, query_scales, *([None, bias.weight, bias.buckets] if bias else [])],
            [(torch.float32, (qkv.shape[0], heads * size)), (cache.dtype, cache.shape)],
            heads=heads,
            scale=scale,
            window=window,
            cap=cap,
            **_head_attributes(size, norms and norms[0]),
            **{name: 1 for name, holds in flags.items() if holds},
        )
        return output, cache
    queries, keys, values = qkv[:, : (heads + 2 * kv_heads) * size].split([heads * size, *[kv_heads * size] * 2], dim=1)
    if norms and norms_values:
        values = functional.rms_norm(values.unflatten(1, (-1, size)), [size], None, norms[0].epsilon).flatten(1)
    cache = store_keys(torch.cat([keys, values], dim=1), cache, rope, rows, sizes, norms and norms[1])
    queries = _heads(queries, size, norms and norms[0], rope, rows.positions)
    queries = queries if query_scales is None else queries * query_scales[rows.positions, None, None]
    return _attend(queries, cache, rows, scale, window, cap, bias), cache


def store_keys(
    kv: Tensor, cache: Tensor, rope: Tensor | None, rows: Rows, sizes: Dimensions, norm: Norm | None = None
) -> Tensor:
    """The half of `attention` that writes the cache, for rows that have only keys and values."""
    if torch.onnx.is_in_onnx_export():
        inputs = _cache_inputs(kv, cache, rope, rows, None, norm)
        return node("StoreKeys", inputs, [(cache.dtype, cache.shape)], **_head_attributes(sizes.head_dim, norm))[0]
    keys, values = kv.chunk(2, dim=1)
    cache[0, rows.sequences, :, rows.slots] = _heads(keys, sizes.head_dim, norm, rope, rows.positions).to(cache.dtype)
    cache[1, rows.sequences, :, rows.slots] = values.unflatten(1, (-1, sizes.head_dim)).to(cache.dtype)
    return cache


def shared_attention(
    queries: Tensor,
    cache: Tensor,
    rope: Tensor | None,
    rows: Rows,
    sizes: Dimensions,
    *,
    scale: float,
    window: int = 0,
    norm: Norm | None = None,
    narrowed: bool = False,
) -> Tensor:
    """The half that reads it, for another layer's keys and values. If `narrowed`, the queries are the picked rows'."""
    if torch.onnx.is_in_onnx_export():
        inputs = _cache_inputs(
            queries, cache, rope, rows._replace(live=rows.live_picks) if narrowed else rows, norm, None
        )
        return node(
            "SharedAttention",
            [*inputs, None, rows.picks if narrowed else None],
            [(torch.float32, queries.shape)],
            heads=sizes.heads,
            scale=scale,
            window=window,
            cap=0.0,
            **_head_attributes(sizes.head_dim, norm),
        )[0]
    if narrowed:
        rows = rows._replace(**{name: getattr(rows, name)[rows.picks] for name in ("positions", "sequences", "mask")})
    return _attend(_heads(queries, sizes.head_dim, norm, rope, rows.positions), cache, rows, scale, window, 0.0)


def _cache_inputs(
    x: Tensor, cache: Tensor, rope: Tensor | None, rows: Rows, query_norm: Norm | None, key_norm: Norm | None
) -> list[Tensor | None]:
    gains = [norm.weight if norm else None for norm in (query_norm, key_norm)]
    return [x, cache, rope, rows.positions, rows.slots, rows.sequences, rows.lengths, rows.mask, rows.live, *gains]


def _head_attributes(size: int, norm: Norm | None) -> dict[str, float | str]:
    return {"head_size": size, "epsilon": norm.epsilon if norm else 0.0, "offset": norm.offset if norm else 0.0}


def _heads(x: Tensor, size: int, norm: Norm | None, rope: Tensor | None, positions: Tensor) -> Tensor:
    """[rows, heads, size], normalised and rotated."""
    if norm:
        x = _normalised(x.unflatten(1, (-1, norm.size)), norm).flatten(1)
    x = x.unflatten(1, (-1, size))
    return x if rope is None else _rotated(x, rope[positions])


def _attend(
    queries: Tensor, cache: Tensor, rows: Rows, scale: float, window: int, cap: float, bias: RelativeBias | None = None
) -> Tensor:
    output, group = torch.empty_like(queries), queries.shape[1] // cache.shape[2]
    for sequence in rows.sequences.unique():
        own, length = rows.sequences == sequence, int(rows.lengths[sequence])
        mask = functional.pad(rows.mask[own], (length, 0), value=True)
        if window:
            mask &= mask.flip(1).cumsum(1).flip(1) <= window
        keys, values = cache[:, sequence, :, : mask.shape[1]].float().repeat_interleave(group, dim=1)
        scores = queries[own].transpose(0, 1) @ keys.transpose(1, 2) * scale
        if bias:
            scores = scores + bias.at(mask.cumsum(1) - 1 - rows.positions[own, None])
        if cap:
            scores = cap * torch.tanh(scores / cap)
        output[own] = (scores.masked_fill_(~mask, -torch.inf).softmax(2) @ values).transpose(0, 1)
    return output.flatten(1)


def _rotated(heads: Tensor, angles: Tensor) -> Tensor:
    (cos, sin), pairs = angles[:, :, None].unbind(1), angles.shape[2]
    x, y, still = heads.split([pairs, pairs, heads.shape[2] - 2 * pairs], dim=2)
    return torch.cat([x * cos - y * sin, y * cos + x * sin, still], dim=2)
