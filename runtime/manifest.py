"""The bundle's table of contents, manifest.json. docs/bundle.md describes it."""

import hashlib
import json
from pathlib import Path, PurePosixPath
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError

from foretree.runtime.errors import ForetreeError

FORMAT = 1
MANIFEST = "manifest.json"
TOKENIZER = "tokenizer.json"
UPDATED = ".updated"
MAX_CONTEXT = 1 << 20
LOWERINGS = {"cpu": "cpu", "cuda": "portable", "tensorrt": "portable", "onnx": "portable"}  # by back end


def portable_capacity(context: int, span: int) -> int:
    """Slots of a portable cache: the context, a tree, and a pass's padding. Fused attention wants a round number."""
    return -(-(context + 2 * span) // 64) * 64


def cuda_lacks(quant: str, precision: str | None) -> str | None:
    if precision == "bf16" and quant != "none":
        return (
            f"ONNX Runtime's CUDA provider cannot widen {quant} to bf16: export with --precision fp16 or --quant none"
        )
    return None


def _inside_bundle(path: str) -> str:
    if (
        not path
        or "\\" in path
        or "\0" in path
        or PurePosixPath(path).is_absolute()
        or ".." in PurePosixPath(path).parts
    ):
        raise ValueError("the path leaves the bundle")
    return path


RelativePath = Annotated[str, AfterValidator(_inside_bundle)]
Size = Annotated[int, Field(gt=0, le=1 << 48)]
DataType = Literal["bool", "uint8", "int8", "int32", "int64", "float16", "bfloat16", "float32"]
BackendName = Literal["cpu", "cuda", "tensorrt", "onnx"]
Quant = Literal["int4", "int8", "none"]
Precision = Literal["fp16", "bf16", "fp32"]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class File(Record):
    size: NonNegativeInt
    sha256: str

    @classmethod
    def of(cls, path: Path) -> "File":
        with path.open("rb") as file:
            return cls(size=path.stat().st_size, sha256=hashlib.file_digest(file, "sha256").hexdigest())


class Tensor(Record):
    dtype: DataType
    shape: list[Size | str]


class StoredTensor(Record):
    dtype: DataType
    shape: list[Size]
    offset: Annotated[int, Field(ge=0, le=1 << 48)]


class Weights(Record):
    file: RelativePath
    tensors: dict[str, StoredTensor] = {}  # listed where the runtime reads the file itself


class Graph(Record):
    file: RelativePath
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    weights: Weights | None = None
    frozen: dict[int, RelativePath] = {}  # by width: the same graph with literal shapes


class Lowering(Record):
    precision: Precision | None = None
    graphs: dict[str, Graph]


class ModelFacts(Record):
    source: str
    architecture: str
    vocabulary: Size
    context: Annotated[int, Field(gt=0, le=MAX_CONTEXT)]
    layers: NonNegativeInt  # that have a KV cache
    heads: Size
    key_heads: Size
    head_size: Size
    window: NonNegativeInt = 0  # of the layers that have a sliding one
    parameters: Size


class DraftFacts(ModelFacts):
    kind: Literal["model", "pard", "eagle", "eagle3", "medusa", "mlp", "exit", "skip"] = "model"
    stages: Annotated[int, Field(ge=0, le=64)] = 0  # of a head that has a graph for each depth
    mask_token: NonNegativeInt = 0  # of "pard"
    pays: bool = True  # unless the export measured otherwise

    @property
    def is_self(self) -> bool:
        return self.kind in ("exit", "skip")


class Text(Record):
    chat_template: str | None = None
    special_tokens: dict[str, str] = {}  # such as bos_token, for the template
    end_tokens: list[NonNegativeInt] = []
    defaults: dict[str, int | float] = {}  # generation options


class Manifest(Record):
    format: int = FORMAT
    written_by: str
    quant: Quant
    widths: Annotated[list[Annotated[int, Field(gt=0, le=4096)]], Field(min_length=1)]
    max_picks: Annotated[int, Field(gt=0, le=4096)]
    target: ModelFacts
    draft: DraftFacts | None = None
    bridge: RelativePath | None = None  # between the two vocabularies, if they differ
    skip_sets: RelativePath | None = None
    drafter_state: RelativePath | None = None
    text: Text
    backends: Annotated[list[BackendName], Field(min_length=1)]  # that the export named
    lowerings: dict[str, Lowering]
    files: dict[RelativePath, File]

    @property
    def has_good_draft(self) -> bool:
        """A head, or a small model with the target's tokenizer. Beside it, the tables add less than they cost."""
        if self.draft is None or self.draft.is_self:
            return False
        if self.draft.kind in ("model", "pard"):
            return self.bridge is None and 6 * self.draft.parameters < self.target.parameters
        return True


def damaged(folder: Path, cause: object) -> ForetreeError:
    return ForetreeError(f"the bundle {folder} is damaged: {cause}; export it again")


def read_manifest(folder: Path) -> Manifest:
    try:
        if not folder.exists():
            raise ForetreeError(f"there is no bundle at {folder}; make one with `foretree export`")
        if not (folder / MANIFEST).is_file():
            raise ForetreeError(f"{folder} is not a bundle: it has no {MANIFEST}; make one with `foretree export`")
        document = json.loads((folder / MANIFEST).read_text("utf-8-sig"))
    except OSError as error:
        raise ForetreeError(f"cannot read the bundle {folder}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise damaged(folder, f"{MANIFEST} is not JSON ({error})") from error
    version = document.get("format") if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        raise damaged(folder, f"{MANIFEST} states no format version")
    if version > FORMAT:
        raise ForetreeError(
            f"the bundle {folder} has format {version}, newer than this release's {FORMAT}: upgrade foretree"
        )
    try:
        return Manifest.model_validate(document)
    except ValidationError as error:
        first = error.errors()[0]
        raise damaged(folder, f"{MANIFEST}, {'.'.join(map(str, first['loc']))}: {first['msg']}") from error
