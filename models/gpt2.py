"""GPT-2 and DistilGPT-2: layer norms, learned positions, and matrices stored transposed."""

from collections.abc import Sequence
from typing import cast

from torch import Tensor, nn

from foretree.kernels.layout import MAX_HEAD_DIM
from foretree.models.base import Dimensions, Norm, Projection, Rows, renamed
from foretree.models.causal import Block, CausalModel, Parts
from foretree.models.config import Config, UnsupportedModelError
from foretree.models.operators import add_norm, attention, embed, linear


class Layer(Block):
    def __init__(self, config: Config, sizes: Dimensions, epsilon: float, index: int) -> None:
        super().__init__()
        hidden = config.size("n_embd")
        inner = config.size("n_inner", 4 * hidden)
        self.sizes = sizes
        self.scale = sizes.head_dim**-0.5 if config.get("scale_attn_weights", bool, True) else 1.0
        if config.get("scale_attn_by_inverse_layer_idx", bool, False):
            self.scale /= index + 1
        self.ln_1, self.ln_2 = (Norm(hidden, epsilon, centred=True) for _ in range(2))
        self.c_attn, self.c_out = Projection(hidden, 3 * hidden, True), Projection(hidden, hidden, True)
        self.c_fc, self.c_down = Projection(hidden, inner, True), Projection(inner, hidden, True)

    def attend(self, x: Tensor, cache: Tensor, rope: Tensor | None, rows: Rows, narrow: bool) -> tuple[Tensor, Tensor]:
        qkv = linear(x, self.c_attn, live=rows.live, norm=self.ln_1)
        attended, cache = attention(qkv, cache, None, rows, self.sizes, scale=self.scale)
        picks, live = (rows.picks, rows.live_picks) if narrow else (None, rows.live)
        return linear(attended, self.c_out, live=live, picks=picks, residual=x), cache

    def feed_forward(self, x: Tensor, live: Tensor) -> Tensor:
        inner = linear(x, self.c_fc, live=live, norm=self.ln_2, activation="gelu")
        return linear(inner, self.c_down, live=live, residual=x)


STORED = {".c_attn.": ".attn.c_attn.", ".c_out.": ".attn.c_proj.", ".c_fc.": ".mlp.c_fc.", ".c_down.": ".mlp.c_proj."}


class Gpt2(CausalModel):
    harmless = r"\.attn\.(masked_)?bias$"  # the causal mask

    def __init__(self, config: Config, context: int | None) -> None:
        super().__init__()
        config.require("activation_function", "gelu_new", "gelu_pytorch_tanh", "gelu_fast")
        config.require("add_cross_attention", False)
        hidden, heads = config.size("n_embd"), config.size("n_head", most=1024)
        if hidden % heads or hidden // heads > MAX_HEAD_DIM:
            raise UnsupportedModelError(f"n_head ({heads}) must divide n_embd ({hidden}), into at most {MAX_HEAD_DIM}")
        self.dimensions = sizes = Dimensions(
            vocabulary=config.size("vocab_size"),
            context=config.context(context, "n_positions"),
            hidden=hidden,
            layers=config.size("n_layer", most=1024),
            heads=heads,
            kv_heads=heads,
            head_dim=hidden // heads,
        )
        epsilon = config.positive("layer_norm_epsilon", 1e-5)
        self.wte, self.wpe = Projection(hidden, sizes.vocabulary), Projection(hidden, config.size("n_positions"))
        self.h = nn.ModuleList(Layer(config, sizes, epsilon, index) for index in range(sizes.layers))
        self.ln_f = Norm(hidden, epsilon, centred=True)
        self.lm_head = None if config.get("tie_word_embeddings", bool, True) else Projection(hidden, sizes.vocabulary)

    @property
    def parts(self) -> Parts:
        return Parts(self.wte, cast(Sequence[Layer], self.h), self.ln_f, self.lm_head or self.wte)

    @property
    def tables(self) -> list[Projection]:
        return [*super().tables, self.wpe]

    def embed(self, rows: Rows) -> Tensor:
        places = embed(self.wpe, rows.positions, rows.live, exact=True)
        return add_norm(places, embed(self.wte, rows.tokens, rows.live), rows.live)

    def stored_names(self, parameter: str) -> list[str]:
        parameter = renamed(parameter, list(STORED.items()))
        return [f"transformer.{parameter}", parameter]

    def is_transposed(self, parameter: str) -> bool:
        return ".c_" in parameter and parameter.endswith(".weight")


def build(config: Config, context: int | None) -> Gpt2:
    return Gpt2(config.with_defaults(n_positions=1024), context)
