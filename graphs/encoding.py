"""The graphs that run once for a text, a sound or a picture's tile: an encoder, and the writing of a cross cache."""

import torch
from torch import Tensor

from foretree.graphs.signature import Port, Signature, integers
from foretree.models.caches import Cross
from foretree.models.causal import CausalModel
from foretree.models.encoder_decoder import EncoderDecoder
from foretree.models.encoders.base import Encoder, Frames
from foretree.runtime.bundle.constants import UPDATED

BITS = 8  # arithmetic bounds these graphs, so int4 would lose quality and gain no time


def encoding_graphs(role: str, model: CausalModel, has_own_encoder: bool = True) -> dict[str, Signature]:
    graphs = {f"{role}_encoder": encoder_graph(model, model.encoder)} if model.encoder and has_own_encoder else {}
    return graphs | ({f"{role}_cross": cross_graph(model)} if isinstance(model, EncoderDecoder) else {})


def encoder_graph(model: CausalModel, encoder: Encoder) -> Signature:
    inputs = {"inputs": integers("frames"), "positions": integers("frames"), "live": integers(1)}
    if shape := encoder.input_shape:
        inputs |= {
            "inputs": Port(torch.float32, shape),
            "positions": integers(encoder.rows),
            "live_inputs": integers(1),
        }

    def compute(inputs: dict[str, Tensor]) -> list[Tensor]:
        return [encoder(Frames(**{"live_inputs": inputs["live"]} | inputs))]

    return Signature(inputs, ["encoded"], compute, model, BITS)


def cross_graph(model: EncoderDecoder) -> Signature:
    """For one sequence. The runtime binds it to that one's part of each cache."""
    sizes = model.dimensions
    caches = {
        name: Port(torch.float32, (2, 1, *cache.shape[2:]))
        for name, cache in sizes.caches.items()
        if isinstance(cache, Cross)
    }

    def compute(inputs: dict[str, Tensor]) -> list[Tensor]:
        return model.store_cross(inputs["encoded"], [inputs[name] for name in caches], inputs["live"])

    frames = model.encoder.frames if model.encoder and model.encoder.input_shape else "frames"
    inputs = {"encoded": Port(torch.float32, (frames, sizes.hidden)), "live": integers(1)}
    return Signature(inputs | caches, [name + UPDATED for name in caches], compute, model, BITS)
