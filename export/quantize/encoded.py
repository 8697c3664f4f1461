"""What a model's encoder reads while it is calibrated, and the caches that follow from that."""

import dataclasses

import torch
from torch import Tensor
from torch.nn import functional

from foretree.models.caches import Cross
from foretree.models.causal import CausalModel
from foretree.models.encoder_decoder import EncoderDecoder
from foretree.models.encoders.base import Encoder, Frames

OCTAVES = 5


def encode(encoder: Encoder, text: list[int]) -> Tensor:
    """A text is its own source. Sound and pictures are made up: only the size of each input is wanted."""
    if encoder.input_shape is None:
        live = torch.tensor([len(text)])
        return encoder.forward(Frames(torch.tensor(text), torch.arange(len(text)), live, live))
    rows, columns = encoder.input_shape
    if encoder.reads == "sound":  # louder at low frequencies, and never under the floor of a log-mel spectrogram
        inputs = (0.45 * _clouds(1, rows, columns)[0] + torch.linspace(0.4, -0.4, columns)).clamp(-0.7, 1.3)
    else:
        side, patch = round(rows**0.5), round((columns / 3) ** 0.5)
        colours = _clouds(4, side * patch, side * patch)
        inputs = functional.unfold((0.6 * colours[0] + 0.3 * colours[1:]).clamp(-1, 1), patch, stride=patch).T
    lives = torch.tensor([rows]), torch.tensor([encoder.frames])
    return encoder.forward(Frames(inputs, torch.arange(encoder.rows), *lives))


@dataclasses.dataclass(frozen=True)
class Attended:
    """The cross-attention caches of some texts, each a sequence."""

    caches: dict[str, Tensor]
    lengths: Tensor

    @classmethod
    def of(cls, model: CausalModel, texts: list[list[int]]) -> "Attended | None":
        if not isinstance(model, EncoderDecoder) or not (encoder := model.encoder):
            return None
        encoded = [encode(encoder, text) for text in (texts if encoder.reads == "text" else texts[:1])]
        sizes, lengths = model.dimensions, torch.tensor(list(map(len, encoded)))
        shape = 2, len(encoded), sizes.heads, int(lengths.max()), sizes.head_dim
        caches = {name: torch.zeros(shape) for name, cache in sizes.caches.items() if isinstance(cache, Cross)}
        for at, own in enumerate(encoded):
            model.store_cross(own, [cache[:, at : at + 1] for cache in caches.values()], lengths[at : at + 1])
        return cls(
            {name: own.expand(2, len(texts), *shape[2:]) for name, own in caches.items()}, lengths.expand(len(texts))
        )


def _clouds(count: int, height: int, width: int) -> Tensor:
    """Noise with as much in each octave, as real sounds and pictures have. Always the same."""
    random, total = torch.Generator().manual_seed(0), torch.zeros(1, count, height, width)
    for octave in range(OCTAVES):
        coarse = torch.randn(1, count, *(side // (3 << octave) + 2 for side in (height, width)), generator=random)
        total += functional.interpolate(coarse, (height, width), mode="bilinear")
    return total[0] / total.std()
