"""Holds each head's draft logits to its authors' own code, on the tests' random weights, over rounds with rejections.

    pip install speculators && pip install --no-deps ibm-fms
    PYTHONPATH=tests python bench/authors.py FOLDER

FOLDER holds checkouts of SafeAILab/EAGLE, FasterDecoding/Medusa, foundation-model-stack/fms-extras, z-lab/dflash and
deepseek-ai/DeepSpec.
With --head, a head that `foretree train` wrote is also loaded by that code, with no tensor missing or left over.
"""

import argparse
import ast
import importlib
import json
import math
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import block_authors
import safetensors.torch
import torch
from block_authors import Reference

import heads
import support
from foretree.export import export

TOLERANCE = 1e-3

Tensors = dict[str, torch.Tensor]


def eagle_module(config: dict[str, Any], tensors: Tensors, third: bool) -> Any:
    settings = importlib.import_module("eagle.model.configs").EConfig(**config)
    settings.rope_scaling, settings.rope_theta = None, config.get("rope_theta", 10000.0)  # transformers 5 moves them
    head = importlib.import_module("eagle.model.cnets" if third else "eagle.model.cnets1").Model(settings).eval()
    assert tuple(head.load_state_dict(tensors, strict=False)) == (["embed_tokens.weight"], [])
    return head


def eagle(kind: str, target: Any) -> Reference:
    tensors, third = heads.random_tensors(kind), kind == "eagle3"
    head = eagle_module(heads.CONFIGS[kind], tensors, third)
    head.embed_tokens = target.get_input_embeddings()

    def logits(tokens: list[int], path: list[int]) -> torch.Tensor:
        states = heads.states_of(target, tokens[:-1])
        state = torch.cat([states[at] for at in (2, heads.LAYERS // 2, heads.LAYERS - 3)], 1) if third else states[-1]
        state, past = head(state[None], input_ids=torch.tensor([tokens[1:]]), use_cache=True)
        for token in path:
            state, past = head(state[:, -1:], input_ids=torch.tensor([[token]]), past_key_values=past, use_cache=True)
        return heads.widened(head.lm_head(head.norm(state[0, -1])), tensors) if third else target.lm_head(state[0, -1])

    return logits


def speculators(kind: str, target: Any) -> Reference:
    from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig

    tensors, config = heads.random_tensors(kind), Eagle3SpeculatorConfig(**heads.CONFIGS[kind])
    config.transformer_layer_config._attn_implementation = "eager"
    head, outputs = Eagle3DraftModel(config).eval(), []
    head.embed_tokens.weight.data = target.get_input_embeddings().weight.clone()
    assert not head.load_state_dict(tensors, strict=False).unexpected_keys
    head.lm_head.register_forward_hook(lambda _, __, output: outputs.append(output[0]))

    def logits(tokens: list[int], path: list[int]) -> torch.Tensor:
        """Its training pass, in which each step is given the next token of the text."""
        states = heads.states_of(target, tokens[:-1] + [0] * len(path))
        tapped = torch.cat([states[at] for at in config.eagle_aux_hidden_state_layer_ids], 1)
        ids = torch.tensor([tokens[1:] + path])
        head(tapped[None], ids, torch.zeros_like(ids), ttt_steps=len(path) + 1)
        return heads.widened(outputs[-1][len(tokens) - 2], tensors)

    return logits


def class_from(file: str, name: str, **names: Any) -> Any:
    """One class of a module whose other imports no longer work."""
    path = next(path for folder in sys.path if (path := Path(folder, file)).exists())
    source = ast.parse(path.read_text())
    source.body = [node for node in source.body if getattr(node, "name", "") == name]
    exec(compile(source, file, "exec"), names := names | {"torch": torch, "nn": torch.nn, "math": math, "List": list})
    return names[name]


def medusa_module(tensors: Tensors, count: int, depth: int) -> Any:
    block = class_from("medusa/model/medusa_model.py", "ResBlock")
    vocabulary, hidden = tensors[f"0.{depth}.weight"].shape
    module = torch.nn.ModuleList(
        torch.nn.Sequential(*(block(hidden) for _ in range(depth)), torch.nn.Linear(hidden, vocabulary, False))
        for _ in range(count)
    )
    module.load_state_dict(tensors)
    return module


def medusa(kind: str, target: Any) -> Reference:
    module = medusa_module(heads.random_tensors(kind), 3, 2)
    return lambda tokens, path: module[len(path)](heads.states_of(target, tokens[:-1])[-1][-1])


def mlp_module(config: dict[str, Any], tensors: Tensors) -> Any:
    names = "emb_dim", "inner_dim", "vocab_size", "n_predict", "tie_weights", "scale_input"
    norm = class_from("fms/modules/layernorm.py", "LayerNormParameterized")
    build = class_from("fms_extras/models/speculator.py", "MLPSpeculator", LayerNormParameterized=norm)
    module = build(**{name: config[name] for name in names if name in config})
    stored = {name.removeprefix("speculator."): tensor for name, tensor in tensors.items()}
    assert stored.keys() == dict(module.named_parameters()).keys()
    module.load_state_dict(stored, strict=False)
    return module


def mlp(kind: str, target: Any) -> Reference:
    module = mlp_module(heads.CONFIGS[kind], heads.random_tensors(kind))

    def logits(tokens: list[int], path: list[int]) -> torch.Tensor:
        state = heads.states_of(target, tokens[:-1])[-1][None, -1:]
        return module(state, torch.tensor([[tokens[-1], *path, 0, 0]]))[len(path), 0, 0]

    return logits


REFERENCES = {
    "eagle3": eagle,
    "eagle3-speculators": speculators,
    "eagle3-qwen": speculators,
    "eagle": eagle,
    "medusa": medusa,
    "mlp": mlp,
    "mlp-tied": mlp,
    **block_authors.REFERENCES,
}


def load_trained(folder: Path) -> Any:
    config = json.loads((folder / "config.json").read_text())
    if "medusa_num_heads" in config:
        tensors = torch.load(folder / "medusa_lm_head.pt", weights_only=True)
        return medusa_module(tensors, config["medusa_num_heads"], config["medusa_num_layers"])
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    if config.get("speculators_model_type") == "dspark":
        build = importlib.import_module("speculators.models.dspark").DSparkDraftModel
        return block_authors.loaded(build(build.config_class(**config)), tensors)
    return mlp_module(config, tensors) if "n_predict" in config else eagle_module(config, tensors, third=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="*", choices=REFERENCES, default=list(REFERENCES))
    parser.add_argument("--head", type=Path, action="append", default=[])
    args = parser.parse_args()
    sys.path[:0] = [os.fspath(args.folder / name) for name in ("Medusa", "EAGLE", "fms-extras", "dflash", "DeepSpec")]
    torch.compiler.set_stance("force_eager")
    errors = {}
    with tempfile.TemporaryDirectory() as folder:
        work, target = Path(folder), heads.deep_model()
        checkpoint = support.save(target, work / "target")
        for kind in args.only:
            head = heads.save_head(kind, work / kind, **block_authors.CHANGES.get(kind, {}))
            bundle = export(checkpoint, work / "bundle", draft=head, quant="none", progress=False)
            errors[kind] = heads.error_over_rounds(bundle, REFERENCES[kind](kind, target))
            print(f"{kind:20} differs by at most {errors[kind]:.1e}", flush=True)
    for folder in args.head:
        print(f"{folder} loads as a {type(load_trained(folder)).__name__}")
    if not all(error < TOLERANCE for error in errors.values()):
        sys.exit(f"some logits differ by more than {TOLERANCE}")


if __name__ == "__main__":
    main()
