"""An opened bundle, whose files have been checked against its manifest."""

from pathlib import Path

from foretree.runtime.errors import ForetreeError
from foretree.runtime.manifest import LOWERINGS, TOKENIZER, File, damaged, read_manifest

HASHED_AT_LOAD = 16 << 20  # larger files are checked by size alone, to keep loading fast


class Bundle:
    def __init__(self, folder: Path, hash_all: bool = False) -> None:
        self.folder = folder
        self.manifest = read_manifest(folder)
        graphs = [graph for lowering in self.manifest.lowerings.values() for graph in lowering.graphs.values()]
        used = {
            TOKENIZER,
            *filter(None, [self.manifest.bridge, self.manifest.skip_sets, self.manifest.drafter_state]),
            *(graph.file for graph in graphs),
            *(graph.weights.file for graph in graphs if graph.weights),
        }
        for backend in self.manifest.backends:
            if LOWERINGS[backend] not in self.manifest.lowerings:
                raise self.damaged(f"its manifest lists no graphs for {backend}")
        for name in used - self.manifest.files.keys():
            raise self.damaged(f"its manifest does not list {name}")
        for name, expected in self.manifest.files.items():
            self._check(name, expected, hash_all)

    def damaged(self, cause: object) -> ForetreeError:
        return damaged(self.folder, cause)

    def _check(self, name: str, expected: File, hash_all: bool) -> None:
        path = self.folder / name
        try:
            if not path.is_file():
                raise self.damaged(f"{name} is missing")
            if (size := path.stat().st_size) != expected.size:
                raise self.damaged(f"{name} has {size} bytes instead of {expected.size}")
            if (hash_all or size <= HASHED_AT_LOAD) and File.of(path) != expected:
                raise self.damaged(f"{name} has changed since the export")
        except OSError as error:
            raise ForetreeError(f"cannot read {path}: {error.strerror}") from error
