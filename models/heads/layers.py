"""What the heads of the EAGLE family share: decoder layers of which the first has other inputs."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from foretree.models.base import Dimensions, Projection, Rows
from foretree.models.config import Config
from foretree.models.heads.base import Shapes, require_fit
from foretree.models.transformer import Traits, read_dimensions


def read_layers(config: Config, shapes: Shapes, target: Dimensions) -> tuple[Config, Traits, Dimensions]:
    own = Config(config.get("transformer_layer_config", dict, dict(config.values)))  # "speculators" nests them
    traits = _traits(own, shapes)
    sizes = read_dimensions(own, target.context, traits)
    require_fit("vocabulary", sizes.vocabulary, target.vocabulary)
    return own, traits, sizes


def _traits(config: Config, shapes: Shapes) -> Traits:
    """Heads for Qwen often call themselves Llamas, so the tensors decide."""

    def holds(ending: str) -> bool:
        return any(name.endswith(ending) for name in shapes)

    return Traits(
        qkv_bias=holds("q_proj.bias"),
        output_bias=holds("o_proj.bias"),
        mlp_bias=holds("down_proj.bias"),
        head_norms=holds("q_norm.weight"),
        sliding=config.sliding_layers(lambda _: False),
    )


def own_embedding(shapes: Shapes, hidden: int, target: Dimensions) -> Projection | None:
    if "embed_tokens.weight" in shapes:
        return Projection(hidden, target.vocabulary)
    require_fit("hidden size", hidden, target.hidden)
    return None


def run_layers(
    layers: Iterable[Any], inputs: Tensor, x: Tensor, caches: list[Tensor], rope: Tensor, rows: Rows
) -> tuple[Tensor, list[Tensor]]:
    """The picked rows of the stream, and the caches. The first attention reads `inputs` as they are."""
    updated = []
    for index, (layer, cache) in enumerate(zip(layers, caches, strict=True)):
        last = index == len(caches) - 1
        source = (x, layer.input_layernorm) if index else (inputs, None)
        x, cache = layer.attend_to(*source, x, cache, rope, rows, last)
        x = layer.feed_forward(x, rows.live_picks if last else rows.live)
        updated.append(cache)
    return x, updated
