"""Progress bars, which all look alike."""

from typing import Any

from tqdm import tqdm


def bar(title: str, total: float, shown: bool) -> "tqdm[Any]":
    layout = "{desc:<20}{percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
    return tqdm(desc=title, total=total, bar_format=layout, disable=not shown)
