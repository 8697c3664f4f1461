"""Puts a bundle in place whole or not at all."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from foretree.runtime.bundle.files import work_folder
from foretree.runtime.bundle.manifest import MANIFEST, read_manifest
from foretree.runtime.errors import ForetreeError
from foretree.runtime.system import flush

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
    with work_folder(destination.parent) as work:
        (work / "new").mkdir()
        yield work / "new"
        for path in (work / "new").rglob("*"):
            flush(path)
        require_replaceable(destination)
        try:
            if destination.exists():
                destination.rename(work / "old")
            (work / "new").rename(destination)
        except BaseException:
            if (work / "old").exists() and not destination.exists():
                (work / "old").rename(destination)
            raise
