"""An offline assistant with a tool: python assistant.py BUNDLE [QUESTION...]"""

import datetime
import sys

import foretree


def weekday(date: datetime.date) -> str:
    """Tells which day of the week a date is.

    Args:
        date: As YYYY-MM-DD.
    """
    return f"{date:%A}"


with foretree.load(sys.argv[1]) as model:
    chat = model.chat(system="You are a helpful assistant.", tools=[weekday], max_tokens=100)
    for question in sys.argv[2:] or ["Which day of the week is 2027-03-03?"]:
        for chunk in chat.stream(question):
            print(chunk.content, end="", flush=True)
        print()
