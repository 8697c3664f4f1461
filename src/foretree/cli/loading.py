"""The flags that name and load a model. A hub name is exported into the user's cache on first use."""

import argparse
import re
import sys
from pathlib import Path

import platformdirs

from foretree.runtime.checks import path_of
from foretree.runtime.errors import ForetreeError
from foretree.runtime.manifest import FORMAT, MANIFEST
from foretree.runtime.model import Model, load

HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
SELF_DRAFT = re.compile(r"self:[\w=]+")


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", help="a bundle's folder, or a hub name to export on first use")
    group = parser.add_argument_group("loading")
    group.add_argument("--threads", type=int, metavar="N", help="default: one for each physical core")
    group.add_argument("--context", type=int, metavar="N", help="default: the bundle's")
    group.add_argument("--backend", default="auto", help="auto (default), cpu, cuda, tensorrt or onnx")
    group.add_argument(
        "--corpus", type=Path, action="append", metavar="FILE", help="text to draft from; may be repeated"
    )
    group.add_argument("--drafter-state", type=Path, metavar="FILE", help="start from what the drafters once learned")
    group.add_argument("--prefix", type=Path, metavar="FILE", help="start with a prompt's cache, from --save-prefix")
    group.add_argument("--draft", metavar="NAME", help="with a hub name: the hub name of a draft model or a head")
    group.add_argument("--quant", choices=["int4", "int8", "none"], help="with a hub name (default: int4)")


def load_model(args: argparse.Namespace, max_sequences: int = 1) -> Model:
    bundle = path_of("bundle", args.bundle)
    if HUB_NAME.fullmatch(args.bundle) and not bundle.parent.exists():
        bundle = _exported(
            args.bundle, args.draft, args.quant or "int4", "cpu" if args.backend == "auto" else args.backend
        )
    elif args.draft or args.quant:
        raise ForetreeError("--draft and --quant go with a hub name; a bundle has them from its export")
    settings = {name: getattr(args, name) for name in ("threads", "backend", "context", "corpus", "drafter_state")}
    model = load(bundle, max_sequences=max_sequences, **settings)
    if args.prefix:
        model.load_prefix(args.prefix)
    for name, reason in model.passed_over.items():
        print(f"[running on {model.backend}, not {name}: {reason}]", file=sys.stderr)
    return model


def _exported(model: str, draft: str | None, quant: str, backend: str) -> Path:
    if draft and (not (HUB_NAME.fullmatch(draft) or SELF_DRAFT.fullmatch(draft)) or Path(draft).exists()):
        raise ForetreeError(f"--draft {draft} is not a hub name: use `foretree export` for a folder")
    name = "+".join(filter(None, [model, draft, quant, backend])).replace("/", "--")
    bundle = platformdirs.user_cache_path("foretree") / f"bundles-{FORMAT}" / name
    if not (bundle / MANIFEST).exists():
        from foretree.export import export

        export(model, bundle, draft=draft, quant=quant, backend=backend)
        print(f"Exported to {bundle}, where later runs will find it.", file=sys.stderr)
    return bundle
