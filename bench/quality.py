"""Perplexity of quantized bundles over an unquantized one, beside llama.cpp's on the same text.

Both score the second half of each 512-token chunk, as llama-perplexity does.
"""

import argparse
import math
import re
import statistics
import subprocess
from pathlib import Path

import foretree

CHUNK = 512


def bundle_perplexity(bundle: Path, text: Path, chunks: int, threads: int) -> float:
    with foretree.load(bundle, threads=threads, context=CHUNK) as model:
        tokens = model.tokenize(text.read_text("utf-8-sig"))
        if len(tokens) < chunks * CHUNK:
            raise SystemExit(f"{text} has {len(tokens)} tokens, too few for {chunks} chunks of {CHUNK}")
        halves = [model.score(tokens[at : at + CHUNK])[CHUNK // 2 :] for at in range(0, chunks * CHUNK, CHUNK)]
    return math.exp(-statistics.fmean(score for half in halves for score in half))


def llama_perplexity(program: Path, gguf: Path, text: Path, chunks: int, threads: int) -> float:
    command = [program, "-m", gguf, "-f", text, "-c", CHUNK, "--chunks", chunks, "-t", threads]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True)
    return float(re.findall(r"Final estimate: PPL = ([\d.]+)", done.stdout + done.stderr)[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("bundles", type=Path, nargs="+", help="the first is the reference, from --quant none")
    parser.add_argument("--llama-perplexity", type=Path, metavar="PROGRAM")
    parser.add_argument("--gguf", type=Path, nargs="+", default=[], help="the first is the reference")
    parser.add_argument("--chunks", type=int, default=12)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    settings = args.text, args.chunks, args.threads
    for paths, measure in [
        (args.bundles, lambda path: bundle_perplexity(path, *settings)),
        (args.gguf, lambda path: llama_perplexity(args.llama_perplexity, path, *settings)),
    ]:
        values = []
        for path in paths:
            values.append(measure(path))
            print(f"{path.name:24}{values[-1]:9.4f}{values[-1] / values[0] - 1:+9.2%}", flush=True)


if __name__ == "__main__":
    main()
