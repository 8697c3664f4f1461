"""The first words of a user's turn. The model writes the rest, which gives more variety than any list of prompts."""

import random
import re
from collections.abc import Iterable
from typing import NamedTuple


class Opening(NamedTuple):
    text: str
    tokens: int  # that the model may add to it
    ending: str  # of the user's turn, after those


class Kind(NamedTuple):
    weight: float
    tokens: int
    texts: str  # choices stand between bars, here and below
    endings: str = ""


QUESTIONS = """
What|Who|When did|Where is|Which|Why do|How many|How does|How can I|Write a|Describe|Explain|Compose|Can you|I have|
Imagine you are|Pretend|Given|Suppose|If|Create a|List|Compare|Please|Edit the following|Rewrite|Consider|My|Extract|
What is the {word}|Who is {Name}|When did {Name}|Where is {Name}|Why is {word}|How does {word}|Who wrote {Name}|
Who played {Name}|What year did {Name}|Who won the {Name}|Where does the {word}|Tell me about {Name}|
Write a story about {Name}|Write a poem about {word}|Write an email about the {word}|Explain how {word}|
Describe the {word}|Imagine you are {Name}|I need help with my {word}|Compare {word} and|What does {word}
"""
PROGRAMS = """
Write a Python function|Implement|Write a program|Write a C++|In JavaScript,|Write a function to {word}|Write an SQL|
Fix this code:\n```python\ndef {word}|Return JSON|How do I {word}
"""
PROBLEMS = """
{Name} has {number}|{Name} buys {number}|{Name} is {number}|{Name} wants to|{Name} and {Name}|There are {number}|
A {word} costs ${number}|A store sells|{Name} earns ${number}|It takes {Name} {number}|If {number}|Find the|Solve|
A {word} has {number}|Every day, {Name}
"""
FOREIGN = """
German to English: Die|German to English: Der|this from German: Nach|into English: Im|French to English: Le|
this from French: Les|Spanish to English: El|into English: La|English to French: The {word}|into German: {Name}
"""
LEADS = """
{Name} {Name}, {number}, was|{Name} ({Name}) -- The|Police in {Name}|A {word}|The {word} of {Name}|{Name} is a|
{Name} {Name} (born|The {Name} {Name} was|In 19{number}, {Name}|Scientists have found that {word}|On Monday, {Name}|
{Name} beat {Name}|Officials said the {word}|The {number}-year-old|Dear {Name},|{Name}, also known as|"{Name}" is a
"""
READINGS = "Summarize this article:|Here is a news story.|Read this text.|From an encyclopedia:|Context:|Some notes:"
REQUESTS = """
Summarize the text above.|Give the main points in three sentences.|What is this about?|Who is involved, and how?|
When and where did this happen?|List the names and numbers in it.|Rewrite it in plain words.|What happened, and why?|
Ask one question about this text, and answer it.|Write a short summary.
"""
ESSAYS = """
Write a news article about {Name} and the {word}.|Write an encyclopedia entry on {Name}.|Explain the term "{word}".|
Who or what is {Name}? Give names, places and dates.|Write a paragraph with the words {word}, {word} and {word}.|
Write a blog post about {word} and {word}.|Tell a story about {Name} and a {word}.
"""
FOLLOW_UPS = """
Summarize that.|Rewrite it in a more formal tone.|Can you say more about the last point?|Make it shorter.|
Give an example.|Are you sure? Check your answer.|What does that have to do with {word}?
"""


def _choices(listed: str) -> list[str]:
    return [choice.strip() for choice in listed.split("|")]


KINDS = [
    Kind(38, 56, QUESTIONS),
    Kind(6, 56, PROGRAMS),
    Kind(14, 72, PROBLEMS),
    Kind(8, 40, "|".join(f"Translate {start}" for start in _choices(FOREIGN))),
    Kind(20, 192, "|".join(f"{task}\n\n{lead}" for task in _choices(READINGS) for lead in _choices(LEADS)), REQUESTS),
    Kind(14, 0, ESSAYS),
]


class Openings:
    def __init__(self, vocabulary: Iterable[str]) -> None:
        """Words from the model's own vocabulary lead it to every subject that it knows."""
        words = [text[1:] for text in vocabulary if re.fullmatch(r" [^\W\d_]{4,}", text)]
        self._words = {
            "word": [word for word in words if word.islower()] or ["garden"],
            "Name": [word for word in words if word.istitle()] or ["Rome"],
            "number": [str(number) for number in range(10, 100)] + list("23456789") * 10,
        }

    def draw(self, chooser: random.Random) -> Opening:
        (kind,) = chooser.choices(KINDS, [kind.weight for kind in KINDS])
        ending = kind.endings and "\n\n" + self._filled(kind.endings, chooser)
        return Opening(self._filled(kind.texts, chooser), kind.tokens, ending)

    def follow_up(self, chooser: random.Random) -> str:
        return self._filled(FOLLOW_UPS, chooser)

    def _filled(self, listed: str, chooser: random.Random) -> str:
        return re.sub(r"{(\w+)}", lambda slot: chooser.choice(self._words[slot[1]]), chooser.choice(_choices(listed)))
