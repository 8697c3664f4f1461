"""The folder in which a training keeps its text and checkpoints, so that it can be resumed."""

import json
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from foretree.runtime.bundle.files import PARTIAL, replacing
from foretree.runtime.errors import ForetreeError
from foretree.runtime.system import locked

FORMAT = 1
LEDGER = "progress.json"


class Workspace:
    def __init__(self, folder: Path, purpose: dict[str, Any]) -> None:
        self.folder, self._purpose = folder, {"format": FORMAT} | purpose
        earlier = 0.0
        if (folder / LEDGER).exists() or not all(map(_is_partial, folder.iterdir())):
            try:
                ledger = json.loads((folder / LEDGER).read_text("utf-8-sig"))
                earlier = float(ledger["seconds"])
            except (OSError, ValueError, LookupError, TypeError) as error:
                raise ForetreeError(f"{folder} exists and is not a training's folder: move it first") from error
            for name, value in self._purpose.items():
                if ledger.get(name) != value:
                    raise ForetreeError(f"{folder} holds a training with another {name}: delete it to start anew")
        self._start = time.monotonic() - earlier
        self.note_time()

    @property
    def seconds(self) -> float:
        """Spent so far, over all runs."""
        return time.monotonic() - self._start

    def note_time(self) -> None:
        """After each piece of work that a resumed run will find."""
        with replacing(self.folder / LEDGER) as path:
            path.write_text(json.dumps(self._purpose | {"seconds": self.seconds}), "utf-8")


def _is_partial(path: Path) -> bool:
    """Left by a killed training. Release 0.1 used the suffix."""
    return path.name.startswith(PARTIAL) or path.suffix == ".partial"


@contextmanager
def open_workspace(folder: Path, purpose: dict[str, Any]) -> Iterator[Workspace]:
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(folder))
        except BlockingIOError as error:
            raise ForetreeError(f"another training is running in {folder}") from error
        except OSError:
            pass  # some file systems have no locks
        yield Workspace(folder, purpose)
