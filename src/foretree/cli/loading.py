"""The flags that name and load a model. A hub name is exported into the user's cache on first use."""

import argparse
import re
import sys
from pathlib import Path

from foretree.cli.cache import bundle_path
from foretree.cli.screen import note
from foretree.runtime.bundle.constants import DEFAULT_CONTEXT
from foretree.runtime.bundle.manifest import MANIFEST
from foretree.runtime.checks import HUB_NAME, path_of, whole_number
from foretree.runtime.engines.cpu import instruction_set
from foretree.runtime.errors import ForetreeError
from foretree.runtime.model import Model, load

DRAFT_WORDS = re.compile(r"off|self:[\w=]+")


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    add_bundle_arguments(parser)
    group = parser.add_argument_group("loading")
    group.add_argument("--threads", type=int, metavar="N", help="default: one for each physical core")
    group.add_argument("--context", type=int, metavar="N", help="default: the bundle's")
    group.add_argument("--backend", default="auto", help="auto (default), cpu, cuda, tensorrt or onnx")
    group.add_argument(
        "--corpus", type=Path, action="append", metavar="FILE", help="text to draft from; may be repeated"
    )
    group.add_argument("--drafter-state", type=Path, metavar="FILE", help="start from what the drafters once learned")
    group.add_argument("--prefix", type=Path, metavar="FILE", help="start with a prompt's cache, from --save-prefix")


def add_bundle_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", help="a bundle's folder, or a hub name to export on first use")
    group = parser.add_argument_group("with a hub name")
    group.add_argument("--draft", metavar="NAME", help="the hub name of a draft model or a head, or off")
    group.add_argument("--quant", choices=["int4", "int8", "none"], help="default: as for export")
    group.add_argument("--lora", metavar="NAME", help="the hub name of an adapter to merge")
    group.add_argument("--revision", metavar="REV", help="its branch, tag or commit")


def find_bundle(args: argparse.Namespace, backend: str = "auto") -> Path:
    bundle = path_of("bundle", args.bundle)
    if _is_hub_name(args.bundle):
        return _exported(args, "cpu" if backend == "auto" else backend)
    if given := [name for name in ("draft", "quant", "lora", "revision") if getattr(args, name) is not None]:
        raise ForetreeError(f"--{given[0]} goes with a hub name; a bundle has it from its export")
    return bundle


def load_model(args: argparse.Namespace, max_sequences: int = 1) -> Model:
    settings = {name: getattr(args, name) for name in ("threads", "backend", "context", "corpus", "drafter_state")}
    model = load(find_bundle(args, args.backend), max_sequences=max_sequences, **settings)
    if args.prefix:
        model.load_prefix(args.prefix)
    for name, reason in model.passed_over.items():
        note(f"running on {model.backend}, not {name}: {reason}")
    return model


def _is_hub_name(text: str) -> bool:
    """Unless it exists, or looks like a slip for a bundle beside others."""
    repository = "/".join(text.split("/")[:2]) if text.lower().endswith(".gguf") else text
    parsed, path = HUB_NAME.fullmatch(repository), Path(text)
    return bool(parsed and parsed["owner"]) and not path.exists() and not any(path.parent.glob(f"*/{MANIFEST}"))


def _exported(args: argparse.Namespace, backend: str) -> Path:
    draft, lora = args.draft, args.lora
    if draft and not (DRAFT_WORDS.fullmatch(draft) or _is_hub_name(draft)):
        raise ForetreeError(f"--draft {draft} is not a hub name: use `foretree export` for a folder")
    if lora is not None and not _is_hub_name(lora):
        raise ForetreeError(f"--lora {lora} is not a hub name: use `foretree export` for a folder")
    if args.revision == "":
        raise ForetreeError("--revision must be a branch, a tag or a commit")
    context = None  # the usual bundle serves any smaller one
    if args.context is not None and whole_number("--context", args.context, 1) > DEFAULT_CONTEXT:
        context = args.context
    model = [args.bundle, args.revision and f"at={args.revision}", lora and f"lora={lora}", draft]
    # The default quant depends on the model. Release 0.1 knew only int4 for it, and wrote the second name.
    quants = args.quant and f"quant={args.quant}", args.quant or "int4"
    paths = [bundle_path([*model, quant, backend, context]) for quant in quants]
    bundle = next((path for path in paths if (path / MANIFEST).exists()), paths[0])
    if not (bundle / MANIFEST).exists():
        if backend == "cpu":
            instruction_set()  # with no kernels, fail before the download
        try:
            from foretree.export import export
        except ForetreeError as error:
            raise ForetreeError(f"there is no folder {args.bundle}, so it is taken for a hub name; {error}") from error

        settings = {name: getattr(args, name) for name in ("draft", "lora", "revision", "quant")}
        export(args.bundle, bundle, backend=backend, context=context, **settings)
        print(f"Exported to {bundle}, where later runs will find it.", file=sys.stderr)
    return bundle
