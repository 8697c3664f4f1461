"""Atomic writes: a file or a folder appears whole or not at all, and a killed writer's leftovers get removed."""

import secrets
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from foretree.runtime.system import flush, locked

PARTIAL = ".foretree-partial-"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which only its owner can read. It replaces `path` if the block ends well."""
    with work_folder(path.parent) as folder:
        (partial := folder / "new").touch(0o600)
        yield partial
        flush(partial)
        partial.replace(path)


@contextmanager
def work_folder(parent: Path) -> Iterator[Path]:
    """A temporary folder, locked while it is in use. One with no lock was left by a killed process."""
    for folder in parent.glob(PARTIAL + "*"):
        with suppress(OSError):
            with locked(folder):
                shutil.rmtree(folder, ignore_errors=True)
            folder.rmdir()  # on Windows the lock was still in it
    while True:
        folder = parent / (PARTIAL + secrets.token_hex(8))
        with ExitStack() as stack:
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            folder.mkdir()
            with suppress(OSError):  # some file systems have no locks
                stack.enter_context(locked(folder, wait=True))
            if folder.exists():  # or another writer swept it before it was locked
                yield folder
                return
