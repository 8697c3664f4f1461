"""What a manifest says of a model that transcribes: how sound becomes its input, and the tokens that steer it."""

from typing import Annotated

from pydantic import Field

from foretree.runtime.bundle.record import Record

SAMPLE_RATE = 16000
FFT_SIZE = 400  # samples
HOP = 160  # samples from one frame to the next
FRAMES_PER_TIMESTAMP = 2

Token = Annotated[int, Field(ge=0, lt=1 << 31)]


class Speech(Record):
    mel_bins: Annotated[int, Field(gt=0, le=FFT_SIZE // 2)]
    frames: Annotated[int, Field(gt=1, le=1 << 16)]  # in a window, which is what the encoder takes at once
    start: Token  # <|startoftranscript|>
    end: Token  # <|endoftext|>. The tokens below it are text
    previous: Token  # <|startofprev|>, which comes before a prompt
    no_speech: Token
    no_timestamps: Token  # the tokens above it are timestamps
    languages: dict[str, Token]  # by code. A model for English alone has none, and no tasks
    tasks: dict[str, Token]
    suppressed: list[Token]
    suppressed_first: list[Token]
    max_first_timestamp: Annotated[int, Field(ge=0)] | None

    @property
    def first_timestamp(self) -> int:
        return self.no_timestamps + 1
