"""How a model wants its pictures: their tiles, and the tokens that stand for them."""

from typing import Annotated

from pydantic import Field

from foretree.runtime.bundle.record import Record, Size

MAX_EDGE = 4096  # transformers never scales a picture beyond it

Edge = Annotated[int, Field(gt=0, le=MAX_EDGE)]
Spread = Annotated[float, Field(gt=0)]


class Pictures(Record):
    longest_edge: Size  # that a picture is scaled to, before it is split
    tile: Edge  # the side of the square that the encoder reads
    patch: Edge
    splits: bool  # into tiles, which an overview of the whole follows
    resample: Annotated[int, Field(ge=0, le=5)]  # Pillow's number for the filter
    rescale: float
    mean: tuple[float, float, float]
    std: tuple[Spread, Spread, Spread]
    tile_tokens: Annotated[int, Field(gt=0, le=1 << 16)]
    placeholder: Annotated[str, Field(min_length=1)]  # the token whose embedding an output of the encoder replaces
    boundary: Annotated[str, Field(min_length=1)]  # the token before each tile, and after the last
    overview: str  # names the tile that shows the whole picture
