"""Files of arrays with a versioned header: NumPy's .npz, with no pickle. docs/bundle.md lists each kind."""

import json
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foretree.runtime.bundle.files import replacing
from foretree.runtime.errors import ForetreeError

FORMATS = {"drafter state": 1, "prefix cache": 1, "vocabulary bridge": 1, "skip sets": 1, "text tables": 1}
HEADER = "header.json"

Arrays = Mapping[str, NDArray[Any]]


class Section(Arrays):
    """The arrays named "NAME/...", by the rest of their names."""

    def __init__(self, arrays: Arrays, name: str) -> None:
        self._arrays, self._prefix = arrays, f"{name}/"

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self._arrays[self._prefix + name]

    def __iter__(self) -> Iterator[str]:
        return (name.removeprefix(self._prefix) for name in self._arrays if name.startswith(self._prefix))

    def __len__(self) -> int:
        return sum(1 for _ in self)


def write_archive(path: Path, kind: str, owner: str, arrays: Iterable[tuple[str, NDArray[Any]]]) -> None:
    """Whole or not at all. `owner` identifies what the arrays are valid for."""
    try:
        if path.exists() and not (path.is_file() and (not path.stat().st_size or _kind_of(path) == kind)):
            raise ForetreeError(f"{path} exists and is no {kind}: choose another file")
        with replacing(path) as partial, zipfile.ZipFile(partial, "w") as archive:
            header = {"kind": kind, "format": FORMATS[kind], "owner": owner}
            archive.writestr(zipfile.ZipInfo(HEADER), json.dumps(header))
            for name, array in arrays:
                with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                    np.save(member, array, allow_pickle=False)
    except OSError as error:
        raise ForetreeError(f"cannot write the {kind} {path}: {error.strerror or error}") from error


@contextmanager
def read_archive(path: Path, kind: str, owner: str) -> Iterator[Arrays]:
    """The arrays are read as they are asked for. Whatever fails in the block counts as damage to the file."""
    try:
        with path.open("rb") as file:
            if (found := _kind_of(path)) != kind:
                raise ForetreeError(f"{path} is no {kind}" + (f", but a {found}" if found else ", or is cut short"))
            with np.load(file, allow_pickle=False) as arrays:
                header = json.loads(arrays[HEADER])
                if header["format"] > FORMATS[kind]:
                    raise ForetreeError(f"the {kind} {path} is newer than this release: upgrade foretree")
                if header["owner"] != owner:
                    raise ForetreeError(f"the {kind} {path} was saved from another model or back end")
                yield arrays
    except ForetreeError:
        raise
    except OSError as error:
        raise ForetreeError(f"cannot read the {kind} {path}: {error.strerror or error}") from error
    except Exception as error:  # zipfile and NumPy raise many kinds
        raise ForetreeError(f"the {kind} {path} is damaged: {error}") from error


def checked(array: NDArray[Any], dtype: type, *shape: int | None, below: int | None = None) -> NDArray[Any]:
    """An axis of None may have any size."""
    if array.dtype != dtype or any(size not in (None, found) for size, found in zip(shape, array.shape, strict=True)):
        raise ValueError("an array has the wrong type or shape")
    if below is not None and array.size and not (array.min() >= 0 and array.max() < below):
        raise ValueError("an array holds numbers out of range")
    return array


def _kind_of(path: Path) -> str | None:
    try:
        with zipfile.ZipFile(path) as archive, archive.open(HEADER) as header:
            kind = json.loads(header.read(4096))["kind"]
        return kind if kind in FORMATS else None
    except Exception:
        return None
