"""An adapter's settings, and its tensors grouped by the base model's tensor that they change."""

import logging
import re
from dataclasses import dataclass, field
from typing import Annotated, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, FiniteFloat, PositiveInt, Strict

from foretree.export.checkpoint.folder import Folder, StoredWeights
from foretree.export.checkpoint.readers import FLOATS, parse_settings
from foretree.runtime.errors import ForetreeError

ADAPTER = "adapter_config.json"
FILES = ["adapter_model.safetensors", "adapter_model.bin"]
# Variants that are no sum of the base's matrices and two factors, or that have not been compared with PEFT.
VARIANTS = ["alora_invocation_tokens", "arrow_config", "enable_lora", "kasa_config", "layer_replication"]
VARIANTS += ["megatron_config", "monteclora_config", "use_bdlora", "use_qalora", "velora_config"]
# These steer the training, or show in the tensors. PEFT itself sets fan_in_fan_out by each layer's type.
HARMLESS = {"auto_mapping", "bias", "eva_config", "exclude_modules", "fan_in_fan_out", "inference_mode"}
HARMLESS |= {"layers_pattern", "layers_to_transform", "lora_bias", "lora_dropout", "megatron_core", "merge_weights"}
HARMLESS |= {"qalora_group_size", "runtime_config", "target_modules"}
HARMLESS |= {"astra_config", "corda_config", "loftq_config", "lora_ga_config"}
# The others, such as PiSSA, also change the base model's weights before the training.
PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "nora")
NOT_TEXT = re.compile(r"(^|\.)(vision_tower|visual|audio_tower|multi_modal_projector|embed_vision|embed_audio)\.")
# The parameters of a layer's experts, in the order in which PEFT wraps them. Before 0.19 it swapped their axes.
STACKS, STACKS_SINCE = ("gate_up_proj", "down_proj"), [0, 19]

Role = Literal["A", "B", "magnitude", "added bias", "rows", "start", "copy"]
# By the end of a tensor's name: the parameter that it changes, and how. The first that fits counts.
ROLES: dict[str, tuple[str, Role]] = {
    "lora_A.weight": ("weight", "A"),
    "lora_B.weight": ("weight", "B"),
    "lora_B.bias": ("bias", "added bias"),
    "lora_embedding_A": ("weight", "A"),
    "lora_embedding_B": ("weight", "B"),
    "lora_magnitude_vector": ("weight", "magnitude"),
    "lora_magnitude_vector.weight": ("weight", "magnitude"),
    "token_adapter.trainable_tokens_delta": ("weight", "rows"),
}
for _name in "weight", "bias":
    ROLES[f"modules_to_save.{_name}"] = _name, "copy"
    for _holder in "token_adapter.base_layer", "base_layer", "original_module":
        ROLES[f"{_holder}.{_name}"] = _name, "start"

logger = logging.getLogger("foretree")


class Settings(BaseModel):
    model_config = ConfigDict(extra="allow")

    peft_type: Literal["LORA"]
    peft_version: str = ""
    task_type: Literal["CAUSAL_LM"] = "CAUSAL_LM"
    base_model_name_or_path: str = ""
    revision: str | None = None  # of the base
    r: PositiveInt = 8
    lora_alpha: FiniteFloat = 8
    rank_pattern: dict[str, PositiveInt] = {}
    alpha_pattern: dict[str, FiniteFloat] = {}
    use_rslora: Annotated[bool, Strict()] = False
    use_dora: Annotated[bool, Strict()] = False
    init_lora_weights: bool | str = True
    target_parameters: list[str] = []
    modules_to_save: list[str] = []
    trainable_token_indices: list[int] | dict[str, list[int]] = []
    ensure_weight_tying: bool = False


class Slice(NamedTuple):
    """Of a stack: one of the equal parts of one expert's rows."""

    expert: int
    experts: int
    part: int
    parts: int


@dataclass
class Change:
    """All that an adapter holds for one parameter of one module.

    "start" stands in for the base's tensor, wherever that is shared. "copy" is the module's own, from modules_to_save.
    """

    module: str  # or the parameter, where target_parameters names that
    name: str  # of the parameter, in the model that was trained
    tensors: dict[Role, str] = field(default_factory=dict)
    slice: Slice | None = None

    @property
    def is_stack(self) -> bool:
        return self.name.rpartition(".")[2] in STACKS

    @property
    def is_embedding(self) -> bool:
        return ".lora_embedding_A" in self.tensors.get("A", "")


class Adapter:
    def __init__(self, folder: Folder) -> None:
        self.folder, self.source = folder, folder.source
        self._where = f"{ADAPTER} of {self.source}"
        self.settings = parse_settings(Settings, folder.read_json(ADAPTER), self._where)
        self._check_settings()
        self.weights = StoredWeights(folder, {}, FILES)
        self.changes = self._group()

    def rank(self, module: str) -> int:
        return int(self._for(module, self.settings.rank_pattern, self.settings.r))

    def scaling(self, module: str) -> float:
        alpha, rank = self._for(module, self.settings.alpha_pattern, self.settings.lora_alpha), self.rank(module)
        return float(alpha / (rank**0.5 if self.settings.use_rslora else rank))

    def trained_rows(self, module: str) -> list[int]:
        if isinstance(stated := self.settings.trainable_token_indices, list):
            return stated
        return next((rows for name, rows in stated.items() if module.endswith(name)), [])

    def _for(self, module: str, patterns: dict[str, int] | dict[str, float], otherwise: float) -> float:
        try:
            return next((own for key, own in patterns.items() if re.match(rf"(.*\.)?({key})$", module)), otherwise)
        except re.error as error:
            raise ForetreeError(f"{self._where}: {list(patterns)} are not all regular expressions: {error}") from error

    def _check_settings(self) -> None:
        others = {name for name, value in (self.settings.model_extra or {}).items() if value}
        if variant := next((name for name in VARIANTS if name in others), None):
            raise ForetreeError(f"{self._where}: {variant} is not supported: merge the adapter with PEFT")
        if (start := self.settings.init_lora_weights) not in PLAIN_STARTS:
            raise ForetreeError(
                f"{self._where}: init_lora_weights = {start!r} is not supported, since it may change the base model: "
                "convert it to a plain LoRA, or merge it with PEFT"
            )
        self.scaling("")  # tries every pattern now, and not in the middle of an export
        if unknown := sorted(others - HARMLESS):
            logger.warning("%s has settings that are not known, and not used: %s", self._where, ", ".join(unknown))

    def _group(self) -> list[Change]:
        changes: dict[str, Change] = {}
        left_out = [stored for stored in self.weights.entries if NOT_TEXT.search(stored)]
        for stored, entry in self.weights.entries.items():
            if NOT_TEXT.search(stored):
                continue
            if entry.dtype not in FLOATS:
                raise ForetreeError(
                    f"{stored} of {self.source} is {entry.dtype}; only fp32, fp16 and bf16 are supported"
                )
            module, parameter, role = self._role_of(stored.removeprefix("base_model.model."))
            targeted = self._targeted(module) if role in ("A", "B") else None
            name = targeted or f"{module}.{parameter}"
            change = changes.setdefault(name, Change(targeted or module, name))
            other = change.tensors.setdefault(role, stored)
            if other != stored and not self.weights.tensor(other).equal(self.weights.tensor(stored)):
                raise ForetreeError(f"{other} and {stored} of {self.source} differ, but stand for one tensor")
        if not changes:
            raise ForetreeError(f"the adapter {self.source} holds no tensors for a language model")
        if left_out:
            logger.warning(
                "%d tensors of %s are left out, with the parts for images and sound: %s, ...",
                *(len(left_out), self.source, left_out[0]),
            )
        return list(changes.values())

    def _targeted(self, wrapper: str) -> str | None:
        """The parameter of target_parameters that a LoRA is for. PEFT wraps its module once for each, unnamed."""
        module, depth = re.subn(r"\.base_layer\b", "", wrapper)
        endings = tuple(f".{target}" for target in self.settings.target_parameters)
        holds_stacks = module.endswith(".experts")
        names = [f"{module}.{own}" for own in (STACKS if holds_stacks else ["weight"])]
        if depth >= len(targeted := [name for name in names if f".{name}".endswith(endings)]):
            return None
        if holds_stacks and list(map(int, re.findall(r"\d+", self.settings.peft_version))) < STACKS_SINCE:
            raise ForetreeError(
                f"{self._where}: target_parameters on experts is supported from peft_version 0.19: "
                "merge the adapter with the PEFT that trained it"
            )
        return targeted[-1 - depth]

    def _role_of(self, name: str) -> tuple[str, str, Role]:
        for ending, (parameter, role) in ROLES.items():
            if name.endswith(f".{ending}"):
                return name.removesuffix(f".{ending}"), parameter, role
        module, _, parameter = name.rpartition(".")
        # PEFT saves a copy of each module whose name ends so, with all that is inside it.
        is_copy = any(f"{saved}." in name for saved in self.settings.modules_to_save)
        return module, parameter, "copy" if is_copy else "start"
