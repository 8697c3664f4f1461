"""Pictures that go with a question at the command line."""

import argparse
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from foretree.runtime.model import Model, internals_of
from foretree.runtime.pictures.parts import Picture


def add_detail_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--detail", choices=["high", "low"], help="of pictures: low shows each as one tile, which is many times faster"
    )


def read_picture(model: Model, path: Path, detail: str | None) -> Picture:
    # Pillow warns of odd tags, which change no pixel, and of sizes that are refused anyway.
    warnings.filterwarnings("ignore", module=r"PIL\.")
    return internals_of(model).tokenizer.read_picture({"type": "image", "path": path, "detail": detail})


def question(text: str, pictures: Sequence[Picture]) -> dict[str, Any]:
    return {"role": "user", "content": [*pictures, {"type": "text", "text": text}] if pictures else text}
