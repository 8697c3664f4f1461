"""What a layer keeps from one pass to the next. A shape is that of the tensor in torch and in a trace."""

from dataclasses import dataclass

from foretree.kernels.layout import round_up
from foretree.runtime.bundle.constants import CROSS, STATE, TAIL


@dataclass(frozen=True)
class KeysAndValues:
    heads: int
    head_dim: int
    suffix = ""

    @property
    def shape(self) -> tuple[int | str, ...]:
        return 2, "sequences", self.heads, "capacity", self.head_dim


@dataclass(frozen=True)
class Cross:
    """The keys and values of an encoder's output. A pass only reads them."""

    heads: int
    head_dim: int
    frames: int
    suffix = CROSS

    @property
    def shape(self) -> tuple[int | str, ...]:
        return 2, "sequences", self.heads, round_up(self.frames, 64), self.head_dim  # fused attention wants it round


@dataclass(frozen=True)
class Tail:
    """A convolution's last inputs, oldest first."""

    taps: int
    channels: int
    suffix = TAIL

    @property
    def shape(self) -> tuple[int | str, ...]:
        return "sequences", self.taps - 1, self.channels


@dataclass(frozen=True)
class State:
    """A recurrence's matrix for each head."""

    heads: int
    key_size: int
    value_size: int
    suffix = STATE

    @property
    def shape(self) -> tuple[int | str, ...]:
        return "sequences", self.heads, self.key_size, self.value_size


Cache = KeysAndValues | Cross | Tail | State
