"""Splits a picture as Idefics3 and SmolVLM were trained: a grid of square tiles, and then an overview of the whole."""

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from foretree.runtime.bundle.pictures import MAX_EDGE, Pictures

if TYPE_CHECKING:
    from PIL.Image import Image

Size = tuple[int, int]  # width, height


class Grid(NamedTuple):
    rows: int = 0  # none if there is only the overview
    columns: int = 0


def split(image: "Image", settings: Pictures, overview_only: bool) -> tuple[Grid, NDArray[np.uint8]]:
    """The grid, and [tiles, y, x, channel]. One resize in place of these three would give other pixels."""
    side, grid = settings.tile, Grid()
    image = image.resize(_scaled(image.size, settings.longest_edge), settings.resample)
    if settings.splits and not overview_only:
        image = image.resize(_in_whole_tiles(image.size, side), settings.resample)
        if max(image.size) > side:
            grid = Grid(image.height // side, image.width // side)
    corners = [(column * side, row * side) for row, column in np.ndindex(grid)]
    tiles = [image.crop((x, y, x + side, y + side)) for x, y in corners]
    return grid, np.stack([np.asarray(tile) for tile in [*tiles, image.resize((side, side), settings.resample)]])


def patches_of(tile: NDArray[np.uint8], settings: Pictures) -> NDArray[np.float32]:
    """Normalised, as [patches, channel * y * x]."""
    count, patch = settings.tile // settings.patch, settings.patch
    levels = tile.reshape(count, patch, count, patch, 3).transpose(0, 2, 4, 1, 3).reshape(count**2, 3, -1)
    mean, std = (np.array(each, np.float32)[:, None] for each in (settings.mean, settings.std))
    values: NDArray[np.float32] = ((levels * settings.rescale).astype(np.float32) - mean) / std
    return values.reshape(count**2, -1)


def text_for(grid: Grid, settings: Pictures) -> str:
    """What stands for the picture in a prompt: each tile's name, and a placeholder for each of its embeddings."""

    def tile(name: str) -> str:
        return settings.boundary + name + settings.placeholder * settings.tile_tokens

    rows, columns = range(1, grid.rows + 1), range(1, grid.columns + 1)
    lines = "".join("".join(tile(f"<row_{row}_col_{column}>") for column in columns) + "\n" for row in rows)
    return (lines and lines + "\n") + tile(settings.overview) + settings.boundary


def _scaled(size: Size, edge: int) -> Size:
    """Up or down, until the longer side is `edge`. The shorter is made even."""
    shorter = _shorter_side(size, edge)
    size = _oriented(size, edge, max(1, shorter + shorter % 2))
    return size if max(size) <= MAX_EDGE else _oriented(size, MAX_EDGE, max(1, _shorter_side(size, MAX_EDGE)))


def _in_whole_tiles(size: Size, side: int) -> Size:
    longer = math.ceil(max(size) / side) * side
    return _oriented(size, longer, max(1, math.ceil(_shorter_side(size, longer) / side)) * side)


def _shorter_side(size: Size, longer: int) -> int:
    """In floating point, since exact arithmetic would now and then round to another size than training did."""
    aspect = size[0] / size[1]
    return int(longer / aspect if aspect >= 1 else longer * aspect)


def _oriented(like: Size, longer: int, shorter: int) -> Size:
    return (longer, shorter) if like[0] >= like[1] else (shorter, longer)
