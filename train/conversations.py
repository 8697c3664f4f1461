"""What the target is asked, so that it writes the text that a head learns from."""

import itertools
import random
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple

from foretree.export.seeds import FILLERS, seed_prompts
from foretree.runtime.errors import ForetreeError
from foretree.runtime.model import Model
from foretree.runtime.text.tokenizer import Tokenizer

Prompt = str | list[Any]

HELD_OUT = 32  # prompts, at most
ANSWER_TOKENS, QUESTION_TOKENS = 144, 72
TEMPERATURE = 0.7

# The model goes on from these in the user's place, which gives far more variety than any list of prompts.
OPENINGS = """
What; Who; When did; Where is; Which; Why do; How many; How does; How can I; Write a; Describe; Explain; Compose;
Can you; Imagine you are; Pretend; I have; Given; Suppose; A; In a; If; Create a; List; Compare; Please;
Edit the following; Rewrite; Who wrote; Who played; What year; Translate; Tell me about; Implement; Find the;
Consider; My; There are
"""
ARTICLES = """
Write a news article about {event}.
Write a report for a daily paper on {event}, with quotations from those involved.
Write a Wikipedia article about {subject}.
Who or what is {subject}? Give names, places and dates.
"""
EVENTS = """
an arrest; a trial verdict; a house fire; a transfer of a football player; a league match; a royal visit; a storm;
a road accident; a new medical study; an election campaign; a celebrity's wedding; a missing child; a company's results;
a protest; a rescue at sea; a peace talk; a tennis final; a charity run; a new law; an airline's delay; a zoo animal;
a war veteran; a film premiere; a school; a robbery; an archaeological find; a boxing match; a new phone
"""
SUBJECTS = """
a famous song; a rock band; an American president; a European city; a television show; a battle; a film; an actor;
a basketball team; a river; a novel; a king; a chemical element; a university; a video game; a treaty; a holiday;
an organ of the body; a national park; an inventor; a religion; a company; an island; a world championship
"""
FOLLOW_UPS = """
Summarize that.
Give the main points of this text in two sentences.
Rewrite it in a more formal tone.
Can you say more about the last point?
Ask one question about the text above, and answer it.
Make it shorter.
Give an example.
Are you sure? Check your answer.
What is this passage about?
List the names and numbers that you mentioned.
"""


class Turn(NamedTuple):
    """A request. It is answered with the text that the model wrote."""

    prompt: list[int]
    max_tokens: int
    temperature: float


Conversation = Generator[Turn, str, None]


class Prompts(NamedTuple):
    held_out: list[Prompt]  # never trained on
    rest: list[Prompt]
    built_in: bool


def split_prompts(given: Sequence[Prompt] | None, tokenizer: Tokenizer) -> Prompts:
    for number, prompt in enumerate(given or [], 1):
        try:
            if not tokenizer.encode(prompt)[0]:
                raise ForetreeError("it is empty")
        except ForetreeError as error:
            raise ForetreeError(f"prompt {number}: {error}") from error
    prompts = itertools.islice(seed_prompts(), 20000) if given is None else given
    distinct = list({repr(prompt): prompt for prompt in prompts}.values())
    if len(distinct) < 2:
        raise ForetreeError("training needs at least two different prompts, since some are held out")
    random.Random(0).shuffle(distinct)
    count = min(HELD_OUT, max(1, len(distinct) // 10))
    return Prompts(distinct[:count], distinct[count:], given is None)


class Conversations:
    def __init__(self, model: Model, prompts: Prompts) -> None:
        self._model, self._chat = model, bool(model._manifest.text.chat_template)
        self._held_out, self._rest, self._built_in = prompts
        self._answer = max(2, min(ANSWER_TOKENS, model.context // 4))

    def held_out(self) -> Iterator[Conversation]:
        """Greedy, so that a runtime can be made to write the same text."""
        return (self._once(prompt, 0.0) for prompt in self._held_out)

    def for_training(self, first: int) -> Iterator[Conversation]:
        """Endless. The conversations before `first` are left out."""
        for number in itertools.count(first):
            prompt = self._rest[number % len(self._rest)]
            yield self._improvised(prompt, random.Random(number)) if self._built_in else self._once(prompt, TEMPERATURE)

    def _ids(self, prompt: Prompt) -> list[int]:
        chat = [{"role": "user", "content": prompt}] if self._chat and isinstance(prompt, str) else prompt
        return self._model.tokenize(chat)[self._answer - self._model.context :]

    def _once(self, prompt: Prompt, temperature: float) -> Conversation:
        yield Turn(self._ids(prompt), self._answer, temperature)

    def _improvised(self, prompt: Prompt, chooser: random.Random) -> Conversation:
        kind = chooser.random()
        if kind < 0.25:
            subject = chooser.choice([SUBJECTS, FILLERS["topic"]])
            prompt = _one(chooser, ARTICLES, "\n").format(event=_one(chooser, EVENTS), subject=_one(chooser, subject))
        elif kind < 0.65:
            opening = _one(chooser, OPENINGS)
            prompt = opening + (yield Turn(self._opened(opening), min(QUESTION_TOKENS, self._answer), 1.0))
            prompt = prompt if prompt not in self._held_out else opening
        answer = yield Turn(self._ids(prompt), self._answer, TEMPERATURE)
        if self._chat and chooser.random() < 0.3:
            said = [("user", prompt), ("assistant", answer), ("user", _one(chooser, FOLLOW_UPS, "\n"))]
            chat = [{"role": role, "content": content} for role, content in said]
            yield Turn(self._ids(chat), self._answer // 2, TEMPERATURE)

    def _opened(self, opening: str) -> list[int]:
        """The chat template up to the end of these words of the user's."""
        pairs = list(zip(self._ids(f"{opening} a"), self._ids(f"{opening} the"), strict=False))
        return [own for own, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)] or [pairs[0][0]]


def _one(chooser: random.Random, listed: str, separator: str = ";") -> str:
    return chooser.choice(listed.strip().split(separator)).strip()
