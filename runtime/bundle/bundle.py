"""An opened bundle, whose files have been checked against its manifest."""

import logging
import re
from pathlib import Path

from foretree.runtime.bundle.manifest import (
    CHECKSUM,
    LOWERINGS,
    MANIFEST,
    TOKENIZER,
    File,
    Graph,
    checksum_of,
    damaged,
    parse_manifest,
    read_document,
)
from foretree.runtime.errors import ForetreeError

HASHED_AT_LOAD = 16 << 20  # larger files are checked by size alone, to keep loading fast
WITHOUT_CHECKSUM = "foretree 0.1.0"
# In a serialized ONNX tensor, these entries directly follow its name.
EXTERNAL_DATA = re.compile(rb"\x6a.\x0a\x08location\x12.[^\x00-\x1f]+\x6a.\x0a\x06offset\x12.(\d+)\x6a", re.DOTALL)

logger = logging.getLogger("foretree")


class Bundle:
    def __init__(self, folder: Path, verify: bool = False) -> None:
        """`verify` also hashes the large files, and refuses a manifest that was edited."""
        self.folder = folder
        document = read_document(folder)
        self.manifest = parse_manifest(document, folder)
        self.has_checksum = CHECKSUM in document or self.manifest.written_by != WITHOUT_CHECKSUM
        graphs = [graph for lowering in self.manifest.lowerings.values() for graph in lowering.graphs.values()]
        used = {
            TOKENIZER,
            *filter(None, [self.manifest.vocabulary_map, self.manifest.skip_sets, self.manifest.drafter_state]),
            *(graph.file for graph in graphs),
            *(graph.weights.file for graph in graphs if graph.weights),
        }
        for backend in self.manifest.backends:
            if LOWERINGS[backend] not in self.manifest.lowerings:
                raise self.damaged(f"its manifest lists no graphs for {backend}")
        if unlisted := used - self.manifest.files.keys():
            raise self.damaged(f"its manifest does not list {min(unlisted)}")
        for name, expected in self.manifest.files.items():
            self._check(name, expected, verify)
        for graph in graphs:
            self._check_offsets(graph)
        if self.has_checksum and document.get(CHECKSUM) != checksum_of(document):
            if verify:
                raise self.damaged(f"{MANIFEST} has changed since the export")
            logger.warning("%s has changed since the export", folder / MANIFEST)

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

    def _check_offsets(self, graph: Graph) -> None:
        """The runtime finds weights by the manifest, and the graph, which is hashed, says where they really are."""
        if graph.weights and graph.weights.tensors:
            model = (self.folder / graph.file).read_bytes()
            name_ends = {int(found[1]): found.start() for found in EXTERNAL_DATA.finditer(model)}
            for name, tensor in graph.weights.tensors.items():
                if not model.endswith(name.encode(errors="replace"), 0, name_ends.get(tensor.offset, 0)):
                    raise self.damaged(f"{MANIFEST} and {graph.file} disagree about where {name} is stored")
