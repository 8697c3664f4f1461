"""Hybrids of real shapes with random weights: plain decoding beside llama.cpp, and what a tree costs.

Each is set against its dense twin, which has attention in every layer. Make the checkpoints first, export them with
`--effort fast --warm 0`, and convert them for llama.cpp.
"""

import argparse
import json
import random
import statistics
import subprocess
import time
from collections import defaultdict
from pathlib import Path

import foretree
from foretree.bench.machine import describe_machine, machine_facts
from foretree.runtime.cache.keys import CacheKey
from foretree.runtime.cache.kv_cache import Row
from foretree.runtime.model import internals_of

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"  # any will do that llama.cpp knows
SHAPES = {
    "qwen3.5-0.8b": {
        "model_type": "qwen3_5_text",
        "vocab_size": 248320,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
        "rope_parameters": {"rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]},
    },
    "lfm2-1.2b": {
        "model_type": "lfm2",
        "hidden_size": 2048,
        "num_hidden_layers": 16,
        "full_attn_idxs": [2, 5, 8, 10, 12, 14],
    },
}
PROMPT, ANSWER = 256, 64
PARENTS, ACCEPTED = [-1, 0, 0, 1, 1, 2, 3, 6], [0, 1, 3]  # a tree of 8 rows, and the path that is kept


def make(args: argparse.Namespace) -> None:
    import torch
    import transformers

    settings = SHAPES[args.shape] | {"tie_word_embeddings": True}
    if args.dense:
        settings["layer_types"] = ["full_attention"] * int(settings["num_hidden_layers"])
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**settings))
    model.bfloat16().save_pretrained(args.folder)
    transformers.AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(args.folder)


def random_prompt() -> list[int]:
    return random.choices(range(100, 40000), k=PROMPT)


def our_rates(model: foretree.Model) -> tuple[float, float]:
    """Tokens a second: of the prompt, and after the first token."""
    stats = model.generate(random_prompt(), max_tokens=ANSWER + 1, ignore_eos=True, drafter="off").stats
    return PROMPT / stats.first_token_seconds, ANSWER / (stats.seconds - stats.first_token_seconds)


def llama_rates(program: Path, gguf: Path, threads: int) -> tuple[float, ...]:
    def rate(*flags: object) -> float:
        command = [program, "-m", gguf, "-t", threads, "-r", 1, "-o", "json", *flags]
        return float(
            json.loads(subprocess.check_output(list(map(str, command)), stderr=subprocess.DEVNULL))[0]["avg_ts"]
        )

    return rate("-p", PROMPT, "-n", 0), rate("-p", 0, "-n", ANSWER, "-d", PROMPT)


def tree_cost(model: foretree.Model) -> float:
    """A round of 8 rows over a round of one, each with its commit."""
    target, seconds = internals_of(model).loop.target, defaultdict(list)
    kv_cache = target.kv_cache
    target.prefill(cache := kv_cache.acquire(CacheKey([])), random_prompt())
    for parents, path in [([-1], [0]), (PARENTS, ACCEPTED)] * 2:
        for _ in range(6):  # in a row, since a pass pays for the commit before it
            start = time.perf_counter()
            nodes = zip(random_prompt(), parents, strict=False)
            target.run([Row(cache, kv_cache.open(cache, *node), True) for node in nodes])
            kv_cache.commit({cache: path})
            seconds[len(parents)].append(time.perf_counter() - start)
    return statistics.median(seconds[len(PARENTS)]) / statistics.median(seconds[1])


def race(args: argparse.Namespace) -> None:
    figures = defaultdict(list)
    with (
        foretree.load(args.bundle, threads=args.threads) as ours,
        foretree.load(args.dense, threads=args.threads) as dense,
    ):
        print(describe_machine(machine_facts(ours)), flush=True)
        our_rates(ours)
        for _ in range(args.repeats):
            pairs = zip(our_rates(ours), llama_rates(args.llama_bench, args.gguf, args.threads), strict=True)
            for stage, (own, theirs) in zip(["prompt", "decoding"], pairs, strict=True):
                figures[f"{stage}, tokens/s"].append(own)
                figures[f"{stage}, llama.cpp"].append(theirs)
                figures[f"{stage}, ratio"].append(own / theirs)
            figures["8 rows over 1"].append(own := tree_cost(ours))
            figures["8 rows over 1, dense"].append(theirs := tree_cost(dense))
            figures["8 rows over 1, ratio"].append(own / theirs)
    for name, values in figures.items():
        print(f"{name:24}{statistics.median(values):8.2f}  ({min(values):.2f} to {max(values):.2f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    making = commands.add_parser("make", help="save a checkpoint")
    making.add_argument("shape", choices=SHAPES)
    making.add_argument("folder", type=Path)
    making.add_argument("--dense", action="store_true", help="the twin")
    making.set_defaults(run=make)
    racing = commands.add_parser("race")
    racing.add_argument("bundle", type=Path)
    racing.add_argument("dense", type=Path, help="the twin's bundle")
    racing.add_argument("--gguf", type=Path, required=True)
    racing.add_argument("--llama-bench", type=Path, default="llama-bench", metavar="PROGRAM")
    racing.add_argument("--repeats", type=int, default=5)
    racing.add_argument("--threads", type=int, default=2)
    racing.set_defaults(run=race)
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
