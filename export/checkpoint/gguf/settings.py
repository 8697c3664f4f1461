"""Checked reading of the metadata under a GGUF file's architecture."""

from typing import Any

from foretree.export.checkpoint.gguf.file import GgufFile

EMBEDDING = "token_embd.weight"


class Settings:
    def __init__(self, file: GgufFile, architecture: str) -> None:
        self.file, self.architecture, self._prefix = file, architecture, f"{architecture}."

    def stated(self, key: str) -> Any:
        return self.file.metadata.get(self._prefix + key)

    def count(self, key: str, default: int | None = None) -> int:
        if (value := self.file.get(self._prefix + key, int, default)) < 0:
            raise self.file.error(f"has {self._prefix}{key} = {value}, which is no count")
        return value

    def size(self, key: str, default: int | None = None) -> int:
        if not 0 < (value := self.count(key, default)) < 1 << 31:
            raise self.file.error(f"has {self._prefix}{key} = {value}, which is no size")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        return self.file.get(self._prefix + key, float, default)

    def text(self, key: str, default: str) -> str:
        return self.file.get(self._prefix + key, str, default)

    def flags(self, key: str, length: int) -> list[bool]:
        return self.file.get_list(self._prefix + key, bool, length)

    def by_layer(self, key: str, default: int | None = None) -> list[int]:
        """A file may state one count for all layers."""
        if isinstance(self.stated(key), list):
            return self.file.get_list(self._prefix + key, int, self.layers())
        return [self.count(key, default)] * self.layers()

    def shared(self, key: str, default: int | None = None) -> int:
        """The count of all the layers that have any."""
        if len(counts := set(self.by_layer(key, default)) - {0}) != 1:
            raise self.file.error(f"has {self._prefix}{key} = {self.stated(key)!r:.60}, which is not supported")
        return counts.pop()

    def holds(self, ending: str) -> bool:
        """Whether a tensor's name ends so."""
        return any(name.endswith(ending) for name in self.file.entries)

    def require(self, key: str, supported: int) -> None:
        if (value := self.file.get(self._prefix + key, type(supported), supported)) != supported:
            raise self.file.error(f"has {self._prefix}{key} = {value}, which is not supported")

    def layers(self) -> int:
        if (layers := self.size("block_count")) > len(self.file.entries):
            raise self.file.error(f"has too few tensors for its {layers} layers")
        return layers

    def vocabulary(self) -> int:
        if len(shape := self.file.entries[EMBEDDING].shape if EMBEDDING in self.file.entries else ()) != 2:
            raise self.file.error(f"lacks the matrix {EMBEDDING}")
        return shape[0]

    def factors(self, name: str) -> list[float]:
        factors: list[float] = self.file.tensor(name).flatten().tolist()
        return factors
