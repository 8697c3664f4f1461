"""Remembers how pictures were split, so that a second question about one decodes nothing."""

import functools
import hashlib
import threading
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from foretree.runtime.bundle.pictures import Pictures
from foretree.runtime.pictures.parts import Picture
from foretree.runtime.pictures.tiling import Grid, patches_of, split
from foretree.runtime.request.source import EncoderInput

KEPT_LAYOUTS = 1024
KEPT_BYTES = 64 << 20  # of pixels, which are needed until the encoder has run: five pictures of 17 tiles

Key = tuple[bytes, bool]
Layout = tuple[Grid, list[bytes]]  # with each tile's digest


class Tiled(NamedTuple):
    grid: Grid
    tiles: list[EncoderInput]


class TileCache:
    """Any thread may use it. A request holds only its pictures' files, so a long queue holds no more pixels."""

    def __init__(self, settings: Pictures) -> None:
        self._settings = settings
        self._layouts: dict[Key, Layout] = {}  # least recently used first
        self._pixels: dict[Key, NDArray[np.uint8]] = {}  # oldest first
        self._lock = threading.Lock()
        self._turn = threading.Lock()  # to decode a new picture, which can take a gigabyte

    def tiled(self, picture: Picture) -> Tiled:
        """A new picture is decoded now, so that a damaged one fails on its caller's thread and not in the loop."""
        if not (layout := self._known(picture)):
            with self._turn:
                layout = self._known(picture) or self._split(picture)[0]
        grid, digests = layout
        reads = [functools.partial(self._patches, picture, index) for index in range(len(digests))]
        return Tiled(grid, list(map(EncoderInput, digests, reads)))

    def clear(self) -> None:
        with self._lock:
            self._layouts, self._pixels = {}, {}

    def _known(self, picture: Picture) -> Layout | None:
        with self._lock:
            if layout := self._layouts.pop(key := _key(picture), None):
                self._layouts[key] = layout
            return layout

    def _patches(self, picture: Picture, index: int) -> NDArray[np.float32]:
        if (pixels := self._pixels.get(_key(picture))) is None:
            _, pixels = self._split(picture)
        return patches_of(pixels[index], self._settings)

    def _split(self, picture: Picture) -> tuple[Layout, NDArray[np.uint8]]:
        from foretree.runtime.pictures.decoding import decode

        content, key = picture.content, _key(picture)
        image = decode(content, picture.name) if isinstance(content, bytes) else content
        grid, pixels = split(image, self._settings, overview_only=picture.detail == "low")
        # By pixels, so that equal tiles, such as a page's blank ones, are encoded once.
        layout = grid, [hashlib.sha256(tile.data).digest() for tile in pixels]
        with self._lock:
            while self._pixels and pixels.nbytes + sum(own.nbytes for own in self._pixels.values()) > KEPT_BYTES:
                del self._pixels[next(iter(self._pixels))]
            if len(self._layouts) >= KEPT_LAYOUTS:
                del self._layouts[next(iter(self._layouts))]
            self._layouts[key], self._pixels[key] = layout, pixels
        return layout, pixels


def _key(picture: Picture) -> Key:
    return picture.digest, picture.detail == "low"
