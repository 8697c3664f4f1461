"""A base model's weights with an adapter merged into each as it is read, as PEFT's merge_and_unload does in fp32."""

import copy
import functools
import logging
import re
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foretree.export.checkpoint.lora.adapter import Adapter, Change, Role
from foretree.export.checkpoint.lora.experts import as_stored, factors_of, stacked_shape
from foretree.export.checkpoint.readers import FLOATS, Entry, Weights, is_stored_transposed
from foretree.runtime.errors import ForetreeError

EMBEDDINGS, OUTPUT = ("embed_tokens.weight", "wte.weight"), "lm_head.weight"

logger = logging.getLogger("foretree")


class Recipe(NamedTuple):
    weights: Weights
    start: str  # a tensor of those weights
    steps: tuple[Change, ...] = ()


def _plain(name: str) -> str:
    """A checkpoint and the model that loads it may nest the text model, and name LFM3's gates, differently."""
    return re.sub(r"^((model|language_model|transformer)\.)+", "", name).replace("attn.gate_proj.", "attn.g_proj.")


class MergedWeights:
    def __init__(self, base: Weights, adapter: Adapter) -> None:
        self.source, self.quantization = adapter.source, base.quantization
        self._base, self._adapter = base, adapter
        self._changes = {_plain(change.name): change for change in adapter.changes}
        if len(self._changes) < len(adapter.changes):
            twice = next(change for change in adapter.changes if self._changes[_plain(change.name)] is not change)
            raise ForetreeError(f"the adapter {self.source} changes {twice.name} under two names")
        self._read = functools.lru_cache(4)(self._read_finite)  # a layer's experts share two pairs of factors
        self.config = copy.deepcopy(base.config)
        self._vocabulary = self._saved_vocabulary()
        if self._vocabulary:
            text: Any = self.config.get("text_config")
            (text if isinstance(text, dict) else self.config)["vocab_size"] = self._vocabulary

    @functools.cached_property
    def entries(self) -> dict[str, Entry]:
        entries = {name: recipe.weights.entries[recipe.start] for name, recipe in self._recipes.items()}
        return {name: own._replace(dtype="F32") if self._recipes[name].steps else own for name, own in entries.items()}

    def tensor(self, name: str) -> Tensor:
        weights, start, steps = self._recipes[name]
        tensor = weights.tensor(start)
        for change in steps:
            tensor = self._apply(change, tensor.float())
        return tensor

    def _saved_vocabulary(self) -> int | None:
        """A vocabulary that was resized for the training shows only in the saved matrices."""
        for change in filter(None, map(self._changes.get, [*EMBEDDINGS, OUTPUT])):
            if stored := change.tensors.get("copy") or change.tensors.get("start"):
                return next(iter(self._adapter.weights.entries[stored].shape), None)
        return None

    @functools.cached_property
    def _recipes(self) -> dict[str, Recipe]:
        names = {_plain(name): name for name in self._base.entries}
        recipes = {name: Recipe(self._base, name) for name in self._base.entries}
        table = next((key for key in EMBEDDINGS if key in names), None) or next(
            (key for key in EMBEDDINGS if key in self._changes), EMBEDDINGS[0]
        )
        changes = {key: own for pair in self._changes.items() for key, own in as_stored(*pair, names).items()}
        if changes.keys() & {table, OUTPUT} and (shared := self._tied(names.get(table), names.get(OUTPUT))):
            pair = self._tied_recipes(shared, changes.pop(table, None), changes.pop(OUTPUT, None))
            if table not in names:
                names[table] = ("transformer." if table == "wte.weight" else "model.") + table
            recipes[names[table]], recipes[names.setdefault(OUTPUT, OUTPUT)] = pair
            if pair[0] == pair[1]:
                del recipes[names[OUTPUT]]
        for key, change in changes.items():
            if key not in names:
                raise ForetreeError(
                    f"{next(iter(change.tensors.values()))} of the adapter {self.source} "
                    f"belongs to no tensor of {self._base.source}"
                )
            recipes[names[key]] = self._own_copy(change) or self._recipe(names[key], [change])
        for name, recipe in recipes.items():
            self._check(name, recipe)
        return recipes

    def _tied(self, table: str | None, output: str | None) -> str | None:
        """The base's tensor that is both its embedding and its output matrix."""
        if not (table and output):
            return table or output
        tied = self._base.config.get("tie_word_embeddings") is not False
        return table if tied and self._base.tensor(table).float().equal(self._base.tensor(output).float()) else None

    def _tied_recipes(self, shared: str, table: Change | None, output: Change | None) -> tuple[Recipe, Recipe]:
        """PEFT merges the changes of both into the matrix that they share. A saved copy parts from it."""
        copies = [change and self._own_copy(change) for change in (table, output)]
        tying = self._adapter.settings.ensure_weight_tying
        common = self._recipe(shared, [change for change in (table, output) if change])
        if any("A" in change.tensors for change in common.steps) and not any(copies):
            if tying:
                raise ForetreeError(
                    f"the adapter {self.source} sets ensure_weight_tying for a LoRA on the embedding, "
                    "which is not supported"
                )
            logger.warning(
                "%s ties its embedding to its output matrix, so %s changes both, as in PEFT's merge but not as trained",
                *(self._base.source, self.source),
            )
        return copies[0] or common, copies[1] or (tying and copies[0]) or common

    def _own_copy(self, change: Change) -> Recipe | None:
        if "copy" not in change.tensors:
            return None
        return Recipe(self._adapter.weights, change.tensors["copy"], _steps([change]))

    def _recipe(self, name: str, changes: list[Change]) -> Recipe:
        steps = _steps([change for change in changes if "copy" not in change.tensors])
        starts = [change.tensors["start"] for change in changes if "start" in change.tensors]
        saved = self._adapter.weights
        if len(starts) == 2 and not saved.tensor(starts[0]).equal(saved.tensor(starts[1])):
            raise ForetreeError(f"{' and '.join(starts)} of {self.source} differ, but {self._base.source} ties them")
        return Recipe(saved, starts[0], steps) if starts else Recipe(self._base, name, steps)

    def _check(self, name: str, recipe: Recipe) -> None:
        _, dtype, shape = recipe.weights.entries[recipe.start]
        expected = self._base.entries[name].shape if name in self._base.entries else shape
        if self._vocabulary and _plain(name) in (*EMBEDDINGS, OUTPUT):
            expected = (self._vocabulary, *expected[1:])
        if shape != expected:
            raise ForetreeError(
                f"{recipe.start} of {recipe.weights.source} has shape {shape}, "
                f"but {self._base.source} with the adapter {self.source} needs {expected}"
            )
        for change in recipe.steps:
            if dtype not in FLOATS:
                raise ForetreeError(f"{name} of {self._base.source} is {dtype}, so no adapter can be merged into it")
            shapes = self._shapes_for(change, shape)
            for role in sorted(shapes.keys() | change.tensors.keys() - {"start", "copy"}):
                if role not in change.tensors:
                    raise ForetreeError(f"the adapter {self.source} lacks the {role} of {change.module}")
                stored = change.tensors[role]
                if (found := self._adapter.weights.entries[stored].shape) != shapes.get(role):
                    raise ForetreeError(
                        f"{stored} of {self.source} has shape {found}, but its settings and {self._base.source} "
                        f"imply {shapes.get(role, 'no such tensor')}"
                    )

    def _shapes_for(self, change: Change, shape: tuple[int, ...]) -> dict[Role, tuple[int, ...]]:
        if "added bias" in change.tensors:
            return {"added bias": shape}
        if change.is_stack and len(stack := stacked_shape(shape, change)) == 3:
            ranks = stack[0] * self._adapter.rank(change.module)
            return {"A": (ranks, stack[2]), "B": (stack[1], ranks)}
        if len(shape) != 2 or change.is_stack:
            raise ForetreeError(f"the adapter {self.source} changes {change.name}, which is not a matrix")
        if "rows" in change.tensors:
            rows = self._adapter.trained_rows(change.module)
            if not all(0 <= row < shape[0] for row in rows):
                raise ForetreeError(f"trainable_token_indices of {self.source} go beyond the {shape[0]} tokens")
            return {"rows": (len(rows), shape[1])}
        (outputs, inputs), rank = (
            shape[::-1] if self._inputs_first(change) else shape,
            self._adapter.rank(change.module),
        )
        shapes: dict[Role, tuple[int, ...]] = {"A": (rank, inputs), "B": (outputs, rank)}
        if self._adapter.settings.use_dora:
            shapes["magnitude"] = (outputs,)
        return shapes

    def _inputs_first(self, change: Change) -> bool:
        return change.is_embedding or is_stored_transposed(self.config, change.name)

    def _read_finite(self, stored: str) -> Tensor:
        own = self._adapter.weights.tensor(stored).float()
        if not own.isfinite().all():
            raise ForetreeError(f"{stored} of {self.source} holds NaN or infinity")
        return own

    def _apply(self, change: Change, tensor: Tensor) -> Tensor:
        def read(role: Role) -> Tensor:
            return self._read(change.tensors[role])

        scaling = self._adapter.scaling(change.module)
        if "added bias" in change.tensors:
            return tensor + read("added bias") * scaling
        if "rows" in change.tensors:
            rows = torch.tensor(self._adapter.trained_rows(change.module), dtype=torch.long)
            return tensor.index_copy(0, rows, read("rows"))
        if change.is_stack:
            b, a = factors_of(read("B"), read("A"), self._adapter.rank(change.module), change.slice)
            return (b @ a).mul_(scaling).add_(tensor)
        flipped = self._inputs_first(change)
        merged = (read("B") @ read("A")).mul_(scaling).add_(tensor.T if flipped else tensor)
        if "magnitude" in change.tensors:  # DoRA sets the length of each output's weights
            merged *= (read("magnitude") / merged.norm(dim=1))[:, None]
        return merged.T.contiguous() if flipped else merged


def _steps(changes: list[Change]) -> tuple[Change, ...]:
    return tuple(change for change in changes if change.tensors.keys() - {"start", "copy"})
