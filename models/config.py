"""Checked reading of a checkpoint's config.json."""

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from foretree.runtime.bundle.constants import DEFAULT_CONTEXT

T = TypeVar("T")

MAX_SIZE = 1 << 22


class UnsupportedModelError(ValueError):
    """The config asks for something that cannot be run exactly."""


class Config:
    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = values

    def get(self, name: str, kind: type[T], default: T | None = None) -> T:
        """A setting of this type; with no default, it is required."""
        value = self.values.get(name)
        if value is None:
            if default is None:
                raise UnsupportedModelError(f"config.json has no {name}")
            return default
        if kind is float and type(value) is int:
            value = float(value)
        if type(value) is not kind:
            raise UnsupportedModelError(f"config.json: {name} must be of type {kind.__name__}, not {value!r}")
        return value

    def size(self, name: str, default: int | None = None, most: int = MAX_SIZE) -> int:
        if not 1 <= (value := self.get(name, int, default)) <= most:
            raise UnsupportedModelError(f"config.json: {name} must be from 1 to {most}, not {value}")
        return value

    def positive(self, name: str, default: float | None = None) -> float:
        if not 0 < (value := self.get(name, float, default)) < math.inf:
            raise UnsupportedModelError(f"config.json: {name} must be a positive number, not {value}")
        return value

    def with_defaults(self, **defaults: Any) -> "Config":
        """For the settings that config.json leaves out. One that it sets to null stays so."""
        return Config({**defaults, **self.values})

    def with_values(self, **values: Any) -> "Config":
        return Config({**self.values, **values})

    def has(self, name: str) -> bool:
        return self.values.get(name) is not None

    def for_each_layer(self, name: str, meanings: Mapping[Any, T], otherwise: Callable[[int], T]) -> list[T]:
        """A list with an entry for each layer, or else a rule on the layer's index."""
        layers = self.size("num_hidden_layers", most=1024)
        if not self.has(name):
            return list(map(otherwise, range(layers)))
        entries = self.get(name, list)[:layers]
        if len(entries) < layers:
            raise UnsupportedModelError(f"config.json: {name} has {len(entries)} entries for {layers} layers")
        for entry in entries:
            if entry not in list(meanings):
                raise UnsupportedModelError(f"{name} holds {entry!r}, which is not supported")
        return [meanings[entry] for entry in entries]

    def layer_types(self, supported: list[str], otherwise: Callable[[int], str]) -> list[str]:
        return self.for_each_layer("layer_types", {name: name for name in supported}, otherwise)

    def sliding_layers(self, otherwise: Callable[[int], bool]) -> list[bool]:
        return self.for_each_layer("layer_types", {"full_attention": False, "sliding_attention": True}, otherwise)

    def require(self, name: str, *supported: object) -> None:
        """Refuse a setting that is present with any other value."""
        if (value := self.values.get(name)) is not None and value not in supported:
            raise UnsupportedModelError(f"{name} = {value!r} is not supported")

    def context(self, wanted: int | None, name: str = "max_position_embeddings") -> int:
        """The context to export: what is wanted, or a default, but no more than the model declares."""
        return min(wanted or DEFAULT_CONTEXT, self.size(name, 2048, most=1 << 40))
