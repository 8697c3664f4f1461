"""Trains several kinds of head for equally long on one recorded text, and exports each. bench/drafts.py times them.

The first kind writes the text. The others start from a copy of its working folder, as it was before it learned.
The same command goes on after an interruption.
"""

import argparse
import json
import os
import shutil
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

from foretree.export import export
from foretree.train import train
from foretree.train.fitting import CHECKPOINT
from foretree.train.workspace import LEDGER

KINDS = "eagle3", "dspark"  # they read the same layers of the target


def share_text(source: Path, folder: Path, kind: str) -> None:
    began = torch.load(source / CHECKPOINT, weights_only=True)["began"]
    ledger = json.loads((source / LEDGER).read_text()) | {"kind": kind, "seconds": began}
    shutil.copytree(source, folder, copy_function=os.link, ignore=shutil.ignore_patterns(CHECKPOINT, LEDGER))
    (folder / LEDGER).write_text(json.dumps(ledger))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path, help="gets the heads KIND, and the bundles KIND-bundle")
    parser.add_argument("--minutes", type=float, default=60, help="of each training, the shared half included")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--cpu-time", action="store_true", help="count the process's CPU time, as on a busy machine")
    args = parser.parse_args()
    if args.cpu_time:
        mock.patch("foretree.train.workspace.time", SimpleNamespace(monotonic=time.process_time)).start()
    for kind in KINDS:
        head, work = args.folder / kind, args.folder / f"{kind}.training"
        if kind != KINDS[0] and not work.exists():
            share_text(args.folder / f"{KINDS[0]}.training", work, kind)
        if not head.exists():
            train(args.model, head, kind=kind, minutes=args.minutes, threads=args.threads, keep=True)
        report = json.loads((head / "training.json").read_text())
        print(kind, {name: report[name] for name in ("tokens", "steps", "minutes", "tokens_per_round", "acceptance")})
        if not (bundle := args.folder / f"{kind}-bundle").exists():
            export(args.model, bundle, draft=head)


if __name__ == "__main__":
    main()
