"""What the target is asked, so that it writes the text that a head learns from."""

import itertools
import random
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple

from foretree.runtime.errors import ForetreeError
from foretree.runtime.model import Model, internals_of
from foretree.runtime.text.tokenizer import Tokenizer
from foretree.train.openings import Openings

Prompt = str | list[Any]

HELD_OUT = 48  # prompts, at most
ANSWER_TOKENS = 128
ANSWER_TEMPERATURE, USER_TEMPERATURE = 0.7, 0.9
FOLLOW_UP_SHARE = 0.12


class Turn(NamedTuple):
    """A request. It is answered with the text that the model wrote."""

    prompt: list[int]
    max_tokens: int
    temperature: float
    counts: bool = True  # if not, what it writes is only the next turn's prompt


Conversation = Generator[Turn, str, None]


class Prompts(NamedTuple):
    held_out: list[Prompt]  # never trained on
    rest: list[Prompt]


def split_prompts(given: Sequence[Prompt], tokenizer: Tokenizer) -> Prompts:
    for number, prompt in enumerate(given, 1):
        try:
            if not tokenizer.encode(prompt)[0]:
                raise ForetreeError("it is empty")
        except ForetreeError as error:
            raise ForetreeError(f"prompt {number}: {error}") from error
    distinct = list({repr(prompt): prompt for prompt in given}.values())
    if len(distinct) < 2:
        raise ForetreeError("training needs at least two different prompts, since some are held out")
    random.Random(0).shuffle(distinct)
    count = min(HELD_OUT, max(1, len(distinct) // 10))
    return Prompts(distinct[:count], distinct[count:])


class Conversations:
    """Without prompts, the model plays the user too."""

    def __init__(self, model: Model, prompts: Prompts | None) -> None:
        self._model, self._prompts, self._chat = model, prompts, bool(internals_of(model).manifest.text.chat_template)
        self._answer = max(2, min(ANSWER_TOKENS, model.context // 4))
        self._openings = Openings(() if prompts else _token_texts(model))

    def held_out(self) -> Iterator[Conversation]:
        """Greedy, so that a runtime can be made to write the same text."""
        if self._prompts:
            return (self._once(prompt, 0.0) for prompt in self._prompts.held_out)
        return (self._improvised(random.Random(f"held out {number}"), held_out=True) for number in range(HELD_OUT))

    def for_training(self, first: int) -> Iterator[Conversation]:
        """Endless. The conversations before `first` are left out."""
        for number in itertools.count(first):
            if self._prompts:
                yield self._once(self._prompts.rest[number % len(self._prompts.rest)], ANSWER_TEMPERATURE)
            else:
                yield self._improvised(random.Random(number), held_out=False)

    def _ids(self, prompt: Prompt, room: int) -> list[int]:
        return self._model.tokenize(internals_of(self._model).tokenizer.as_question(prompt))[
            room - self._model.context :
        ]

    def _once(self, prompt: Prompt, temperature: float) -> Conversation:
        yield Turn(self._ids(prompt, self._answer), self._answer, temperature)

    def _improvised(self, chooser: random.Random, held_out: bool) -> Conversation:
        prompt, tokens, ending = self._openings.draw(chooser)
        if tokens := min(tokens, self._model.context // 4):
            prompt += yield Turn(self._opened(prompt, tokens), tokens, USER_TEMPERATURE, counts=not held_out)
        prompt += ending
        answer = yield Turn(self._ids(prompt, self._answer), self._answer, 0.0 if held_out else ANSWER_TEMPERATURE)
        if self._chat and not held_out and chooser.random() < FOLLOW_UP_SHARE:
            said = [("user", prompt), ("assistant", answer), ("user", self._openings.follow_up(chooser))]
            chat = [{"role": role, "content": content} for role, content in said]
            yield Turn(self._ids(chat, self._answer), self._answer // 2, ANSWER_TEMPERATURE)

    def _opened(self, opening: str, room: int) -> list[int]:
        """The chat template up to the end of these words of the user's."""
        pairs = list(zip(self._ids(f"{opening} a", room), self._ids(f"{opening} the", room), strict=False))
        return [own for own, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)] or [pairs[0][0]]


def _token_texts(model: Model) -> Iterator[str]:
    """Each after another token, since some tokenizers drop a text's first space."""
    before, decode = model.tokenize("a")[-1:], model.detokenize
    skipped = len(decode(before))
    return (decode([*before, token])[skipped:] for token in range(model.info.vocabulary))
