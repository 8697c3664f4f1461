"""Puts a chat's pictures into its prompt, and finds their positions among its tokens."""

from collections.abc import Callable, Sequence

from foretree.runtime.bundle.pictures import Pictures
from foretree.runtime.errors import ContextLengthError, ForetreeError
from foretree.runtime.pictures.cache import TileCache, Tiled
from foretree.runtime.pictures.parts import Part, read_picture
from foretree.runtime.pictures.tiling import text_for
from foretree.runtime.request.source import EncoderInput, Source

MAX_PICTURES = 64


class Placement:
    def __init__(self, settings: Pictures, id_of: Callable[[str], int | None]) -> None:
        self.cache, self._settings = TileCache(settings), settings
        self._placeholder, self._boundary = id_of(settings.placeholder), id_of(settings.boundary)

    def read(self, parts: Sequence[Part], context: int | None) -> list[Tiled]:
        """It stops at the first picture that overfills the context, so that the work is bounded by that."""
        if len(parts) > MAX_PICTURES:  # of this type, so that a chat makes room
            raise ContextLengthError(f"the prompt has {len(parts)} pictures, more than the limit of {MAX_PICTURES}")
        pictures, tokens = [], 0
        for number, part in enumerate(parts, 1):
            which = f"picture {number} of {len(parts)}: " if len(parts) > 1 else ""
            try:
                pictures.append(self.cache.tiled(read_picture(part)))
            except ForetreeError as error:
                raise ForetreeError(f"{which}{error}") from error
            tokens += len(pictures[-1].tiles) * self._settings.tile_tokens
            if context is not None and tokens > context:
                raise ContextLengthError(
                    f"the prompt's pictures take over {tokens} tokens, more than the context of {context}: "
                    f'with the detail "low", one takes about {self._settings.tile_tokens}'
                )
        return pictures

    def expand(self, rendered: str, pictures: list[Tiled]) -> str:
        """The template writes one placeholder for each picture. Any that a user typed are hidden at this point."""
        first, *rest = rendered.split(self._settings.placeholder)
        if len(rest) != len(pictures):
            raise ForetreeError(f"the chat template shows {len(rest)} pictures, and the messages have {len(pictures)}")
        texts = [text_for(picture.grid, self._settings) for picture in pictures]
        return first + "".join(text + after for text, after in zip(texts, rest, strict=True))

    def locate(self, ids: list[int], pictures: list[Tiled]) -> Source:
        size = self._settings.tile_tokens
        slots = [position for position, token in enumerate(ids) if token == self._placeholder]
        if len(slots) != size * sum(len(picture.tiles) for picture in pictures) or self._boundary not in ids:
            raise ForetreeError("the tokenizer does not give the tokens that this bundle's pictures need")
        starts, placed, spans = iter(slots[::size]), list[tuple[int, EncoderInput]](), []
        for picture in pictures:
            own = [(next(starts), tile) for tile in picture.tiles]
            opening = next(at for at in reversed(range(own[0][0])) if ids[at] == self._boundary)
            placed += own
            spans.append(range(opening, own[-1][0] + size + 1))
        return Source(placed=tuple(placed), pictures=tuple(spans))
