"""Puts a bundle in place whole or not at all."""

import fcntl
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from foretree.runtime.errors import ForetreeError
from foretree.runtime.manifest import MANIFEST, read_manifest

PARTIAL = ".foretree-partial-"
FILE_MANAGER_LITTER = {".DS_Store", "Thumbs.db", "desktop.ini"}


def require_replaceable(destination: Path) -> None:
    """Only an empty folder, or a bundle with nothing else in it, may be replaced."""
    if not destination.exists() or (destination.is_dir() and not any(destination.iterdir())):
        return
    try:
        known = {MANIFEST, *read_manifest(destination).files}
    except ForetreeError as error:
        raise ForetreeError(
            f"{destination} exists and is not a bundle of this release: choose another destination"
        ) from error
    for path in destination.rglob("*"):
        name = path.relative_to(destination).as_posix()
        if not path.is_dir() and name not in known and path.name not in FILE_MANAGER_LITTER:
            raise ForetreeError(f"{destination} holds {name}, which is not part of the bundle: move it first")


@contextmanager
def staged(destination: Path, require_replaceable: Callable[[Path], None] = require_replaceable) -> Iterator[Path]:
    """A folder to write in, which becomes the destination if the block ends well."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(destination.parent)
    work = destination.with_name(PARTIAL + secrets.token_hex(8))
    with ExitStack() as stack:
        stack.callback(shutil.rmtree, work, ignore_errors=True)
        (work / "new").mkdir(parents=True)
        with suppress(OSError):  # some file systems have no locks
            stack.enter_context(locked(work))
        yield work / "new"
        _flush(work / "new")
        require_replaceable(destination)
        try:
            if destination.exists():
                destination.rename(work / "old")
            (work / "new").rename(destination)
        except BaseException:
            if (work / "old").exists() and not destination.exists():
                (work / "old").rename(destination)
            raise


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    with _opened(folder) as descriptor:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield


def _remove_abandoned(parent: Path) -> None:
    """An export that was killed outright leaves its folder, but no lock on it."""
    for folder in parent.glob(PARTIAL + "*"):
        with suppress(OSError), locked(folder):
            shutil.rmtree(folder)


def _flush(folder: Path) -> None:
    """Or a power cut could leave the new name over files that were never written."""
    for path in folder.rglob("*"):
        with _opened(path) as descriptor:
            os.fsync(descriptor)
