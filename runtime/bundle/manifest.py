"""The bundle's table of contents, manifest.json. docs/bundle.md describes it."""

import hashlib
import json
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, NonNegativeInt, ValidationError, model_validator

from foretree.runtime.bundle.constants import UPDATED, EncoderKind
from foretree.runtime.bundle.pictures import Pictures
from foretree.runtime.bundle.record import Record, Size
from foretree.runtime.bundle.speech import Speech
from foretree.runtime.errors import ForetreeError, brief

FORMAT = 2  # the newest. It adds `requires`; a bundle that requires nothing is still written as format 1
NAMED_TEMPLATES = "named_templates"
INT8_CACHE = "int8_cache"
LOSSY = "lossy"  # a reader must say so on each result
DRAFT_FEATURES = {"dflash", "dspark", "mtp", "assistant"}  # each is named as its kind of draft
RECURRENT_STATE, EXPERTS, SHARED_CACHE, GATES = "recurrent_state", "experts", "shared_cache", "gates"
EXTENDED_ATTENTION, ENCODER = "extended_attention", "encoder"
OPERATOR_FEATURES = {RECURRENT_STATE, EXPERTS, SHARED_CACHE, GATES, EXTENDED_ATTENTION, ENCODER}
# What a bundle may require of its reader.
FEATURES = {NAMED_TEMPLATES, INT8_CACHE, LOSSY, *DRAFT_FEATURES, *OPERATOR_FEATURES}
MANIFEST = "manifest.json"
TOKENIZER = "tokenizer.json"
TEXT_TABLES = "text.npz"  # for the native runtime
CHECKSUM = "checksum"
MAX_CONTEXT = 1 << 20
LOWERINGS = {"cpu": "cpu", "cuda": "portable", "tensorrt": "portable", "onnx": "portable"}  # by back end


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
DataType = Literal["bool", "uint8", "int8", "int32", "int64", "float16", "bfloat16", "float32"]
BackendName = Literal["cpu", "cuda", "tensorrt", "onnx"]
Quant = Literal["int4", "int8", "none"]
Precision = Literal["fp16", "bf16", "fp32"]
DraftKind = Literal[
    "model", "pard", "eagle", "eagle3", "medusa", "mlp", "exit", "skip", "dflash", "dspark", "mtp", "assistant"
]
# Keys and values for each token, of which a window's layer reads only the latest; or a state of fixed size, and the
# stash of what pending rows would change in it; or the keys and values of an encoder's output.
CacheKind = Literal["kv", "window", "recurrent", "stash", "cross"]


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
    caches: dict[str, CacheKind]  # the inputs that keep state from pass to pass
    static_copies: Annotated[dict[int, RelativePath], Field(alias="frozen")] = {}  # by bucket, for other consumers

    @model_validator(mode="before")
    @classmethod
    def _with_caches(cls, given: Any) -> Any:
        """Release 0.1 did not list them."""
        if isinstance(given, dict) and "caches" not in given and isinstance(outputs := given.get("outputs"), dict):
            return given | {"caches": {name.removesuffix(UPDATED): "kv" for name in outputs if name.endswith(UPDATED)}}
        return given


class Lowering(Record):
    precision: Precision | None = None
    graphs: dict[str, Graph]


class EncoderSpec(Record):
    reads: EncoderKind
    frames: Annotated[int, Field(gt=0, le=MAX_CONTEXT)]  # rows of its output; for a text, the most
    products: Size  # of weights, for each of those
    start_token: NonNegativeInt = 0  # of the output, after a text


class ModelSpec(Record):
    source: str
    architecture: str
    vocabulary: Size
    context: Annotated[int, Field(gt=0, le=MAX_CONTEXT)]
    layers: NonNegativeInt
    heads: Size
    kv_heads: Annotated[Size, Field(alias="key_heads")]
    head_dim: Annotated[Size, Field(alias="head_size")]
    window: NonNegativeInt = 0  # of the layers that have a sliding one
    parameters: Size
    table_parameters: NonNegativeInt = 0  # of those, in embeddings that are only looked up
    expert_parameters: NonNegativeInt = 0
    expert_share: Annotated[float, Field(gt=0, le=1)] = 1  # of the experts, that one row takes
    encoder: EncoderSpec | None = None
    encoder_parameters: NonNegativeInt = 0  # of all parameters, those that only its input is multiplied by

    @model_validator(mode="after")
    def _multiplies_something(self) -> Self:
        if self.table_parameters + self.encoder_parameters + self.expert_parameters >= self.parameters:
            raise ValueError("its parameters do not add up")
        return self

    @property
    def active_parameters(self) -> float:
        """That one row is multiplied by."""
        idle = self.table_parameters + self.encoder_parameters + self.expert_parameters * (1 - self.expert_share)
        return self.parameters - idle

    @property
    def reads(self) -> EncoderKind | None:
        """What its encoder does."""
        return self.encoder.reads if self.encoder else None

    @property
    def is_encoder_decoder(self) -> bool:
        return self.reads in ("text", "sound")


class DraftSpec(ModelSpec):
    kind: DraftKind = "model"
    stages: Annotated[int, Field(ge=0, le=64)] = 0  # of a head that has a graph for each depth
    mask_token: NonNegativeInt = 0  # of "pard" and of block drafters
    block: Annotated[int, Field(ge=0, le=128)] = 0  # the rows of a block drafter's pass, as it was trained
    anchor_predicts: bool = False  # whether a block's row guesses the token after its own, so that the first does too
    clusters: NonNegativeInt = 0  # of equal size, into which an assistant's vocabulary falls
    scored_clusters: NonNegativeInt = 0  # for each row
    pays: bool = True  # unless the export measured otherwise

    @property
    def is_self(self) -> bool:
        return self.kind in ("exit", "skip")


class Text(Record):
    chat_template: str | None = None
    named_templates: dict[str, str] = {}  # further ones, such as tool_use
    special_tokens: dict[str, str] = {}  # such as bos_token, for the template
    end_tokens: list[NonNegativeInt] = []
    defaults: dict[str, int | float] = {}  # generation options
    tidies_spaces: bool = False  # before punctuation, in what the model writes


class Manifest(Record):
    format: int
    requires: list[str] = []
    written_by: str
    revisions: dict[str, str] = {}  # by role: the commit on the hub
    quant: Quant
    lossy: str | None = None  # the setting by which the export left layers out
    buckets: Annotated[list[Annotated[int, Field(gt=0, le=4096)]], Field(min_length=1, alias="widths")]
    max_picks: Annotated[int, Field(gt=0, le=4096)]
    target: ModelSpec
    draft: DraftSpec | None = None
    vocabulary_map: Annotated[RelativePath | None, Field(alias="bridge")] = None  # if the two vocabularies differ
    skip_sets: RelativePath | None = None
    drafter_state: RelativePath | None = None
    text: Text
    speech: Speech | None = None
    pictures: Pictures | None = None
    backends: Annotated[list[BackendName], Field(min_length=1)]  # that the export named
    lowerings: dict[str, Lowering]
    files: dict[RelativePath, File]

    @property
    def max_rows(self) -> int:
        """Of a pass."""
        return max(self.buckets)


def damaged(folder: Path, cause: object) -> ForetreeError:
    return ForetreeError(f"the bundle {folder} is damaged: {cause}; export it again")


def checksum_of(document: dict[str, Any]) -> str:
    """Of everything else in the manifest, however its JSON is laid out."""
    rest = {key: value for key, value in document.items() if key != CHECKSUM}
    return hashlib.sha256(json.dumps(rest, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def read_manifest(folder: Path) -> Manifest:
    return parse_manifest(read_document(folder), folder)


def read_document(folder: Path) -> dict[str, Any]:
    """The manifest's JSON, if this release can read such a bundle."""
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
    required = document.get("requires")
    if isinstance(required, list) and (lacking := [name for name in map(str, required) if name not in FEATURES]):
        raise ForetreeError(
            f"the bundle {folder} requires {brief(lacking)}, which this release lacks: upgrade foretree"
        )
    return dict(document)


def parse_manifest(document: dict[str, Any], folder: Path) -> Manifest:
    try:
        return Manifest.model_validate(document)
    except ValidationError as error:
        first = error.errors()[0]
        raise damaged(folder, f"{MANIFEST}, {'.'.join(map(str, first['loc']))}: {first['msg']}") from error
