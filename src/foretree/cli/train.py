"""Train a head that drafts for a model, from the model's own text."""

import argparse
from pathlib import Path

from foretree.bench.prompts import read_cases


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a hub name or a checkpoint's folder")
    parser.add_argument("-o", "--output", required=True, metavar="HEAD", help="the folder to write")
    parser.add_argument(
        "--kind", default="eagle3", choices=["eagle3", "dspark", "medusa", "mlp"], help="default: eagle3"
    )
    parser.add_argument("--minutes", type=float, default=60, metavar="N", help="the whole budget (default: 60)")
    parser.add_argument(
        "--prompts",
        type=Path,
        metavar="FILE",
        help="CSV, or a prompt a line as text or JSON (default: the model makes them up)",
    )
    parser.add_argument(
        "--quant", default="int4", choices=["int4", "int8", "none"], help="of the model that writes (default: int4)"
    )
    parser.add_argument("--backend", default="cpu", metavar="NAME", help="where the model writes (default: cpu)")
    parser.add_argument("--device", default="auto", choices=["auto", "cpu", "cuda"], help="where the head learns")
    parser.add_argument("--threads", type=int, metavar="N", help="default: one for each core")
    parser.add_argument("--keep", action="store_true", help="keep HEAD.training, to go on later with more --minutes")
    parser.add_argument("--quiet", action="store_true", help="show no progress")


def run(args: argparse.Namespace) -> None:
    prompts = args.prompts and [case.prompt for case in read_cases(args.prompts)]

    from foretree.train import train

    settings = {
        name: getattr(args, name) for name in ("kind", "minutes", "quant", "backend", "device", "threads", "keep")
    }
    done = train(args.model, args.output, prompts=prompts, progress=not args.quiet, **settings)
    print(f"Wrote {done.head}, from {done.tokens:,} tokens in {done.minutes:.1f} minutes.")
    shares = ", ".join(f"{share:.0%}" for share in done.acceptance)
    print(f"On held-out prompts: {done.tokens_per_round:.2f} tokens a round; its guesses are accepted at {shares}.")
