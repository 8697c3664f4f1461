"""Everyday prompts that get a model writing, for whatever must learn from its own text."""

import itertools
import random
from collections.abc import Iterator
from typing import Any

# Options that override a checkpoint's defaults, so that its text follows its own distribution.
UNFILTERED: dict[str, Any] = {"top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}

TOPICS = """
volcanoes; the Roman Empire; photosynthesis; inflation; learning the guitar; a job interview; black holes;
the immune system; climate change; chess; the printing press; a small bakery; marathon training; electric cars;
the French Revolution; sleep; machine learning; a school play; coral reefs; the Olympic Games; remote work;
a city election; jazz; earthquakes; vaccines; a football final; the stock market; growing tomatoes;
the Second World War; a science fiction film; social media; databases; moving to a new country; the human brain;
a court case; renewable energy; ancient Egypt; public transport; a television series; saving for retirement;
the United Nations; bees; computer security; a museum opening; Shakespeare; the Amazon river; a pop singer;
healthy eating; the American constitution; a hospital; Japan; friendship; a police investigation; space travel; trade;
philosophy
"""
TASKS = """
Explain {topic} to someone who knows nothing about it.
Write a short news report about {topic}, with names, dates and a quotation.
Give me three facts about {topic}: who, when and where.
Write an email to a colleague about {topic}.
What are the advantages and disadvantages of {topic}?
Tell a short story that involves {topic} and {other}.
Sum up the main points of a recent article on {topic} in one paragraph.
How are {topic} and {other} related?
Write the opening of an encyclopedia entry on {topic}.
I need advice on {topic}. What should I do first?
Write a blog post about {topic}.
Who is the best-known person connected with {topic}, and what did they do?
Act as an expert on {topic} and introduce yourself.
Say something about {topic} in {language}, and then put it into English.
Write a Python function that {job}.
Write a {code} program that {job}, and explain how it works.
Give a JSON object that describes {topic}.
A shop sells {a} {things} at ${b} each and gives a discount of {c}%. How much does it take in? Show the steps.
{name} has {a} {things}, buys {b} more each day for a week, and gives half of them away. How many are left?
{name} earns ${a} an hour and works {b} hours a day. How long does it take to earn ${c}00? Think it through.
Make up a word problem about {things}, and solve it.
Solve for x: {b}x + {a} = {c}.
"""
FILLERS = {
    "language": "German; French; Spanish",
    "code": "JavaScript; C++; Python; SQL",
    "job": "sorts a list; counts the words in a file; finds prime numbers; merges two tables; reverses a string",
    "things": "apples; books; tickets; pencils; eggs; marbles",
    "name": "Maria; Tom; A farmer; Priya",
    "topic": TOPICS,
    "other": TOPICS,
}


def everyday_prompts() -> Iterator[str]:
    """Endless, and always the same."""
    chooser = random.Random(0)
    choices = {name: [item.strip() for item in items.split(";")] for name, items in FILLERS.items()}
    for task in itertools.cycle(TASKS.strip().splitlines()):
        numbers = {"a": chooser.randrange(6, 60), "b": chooser.randrange(2, 12), "c": 5 * chooser.randrange(2, 12)}
        yield task.format(**numbers, **{name: chooser.choice(items) for name, items in choices.items()})
