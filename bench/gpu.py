"""Runs the GPU tests, and times plain and speculative decoding beside transformers with a static cache, offline.

With no --model, the weights are random, at the sizes of SmolLM2-1.7B and 135M, and acceptance is scripted:
at a temperature this high the shared noise makes the draft agree with the target, and a fixed share of its
guesses is then spoiled. The draft model really runs, so a round costs what it would.
"""

import argparse
import json
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import tokenizers
import torch
import transformers

import foretree
from foretree.export import export
from foretree.runtime.drafters.neural.draft_model import ModelDrafter
from foretree.runtime.model import internals_of

# hidden, inner, layers, heads, KV heads, vocabulary
SIZES = {
    "real": [(2048, 8192, 24, 32, 32, 49152), (576, 1536, 30, 9, 3, 49152)],
    "tiny": [(512, 2048, 6, 8, 8, 512), (64, 128, 1, 4, 2, 512)],
}
NAMES = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size".split()  # noqa: SIM905
CONTEXT, PROMPT_TOKENS, NEW_TOKENS = 512, 128, 128
ACCEPTANCE = 0.7


def random_checkpoint(folder: Path, sizes: tuple[int, ...], device: str) -> Path:
    config = transformers.LlamaConfig(**dict(zip(NAMES, sizes, strict=True)), tie_word_embeddings=True)
    with torch.device(device):
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16).save_pretrained(folder)
    words = tokenizers.models.WordLevel({f"w{token}": token for token in range(config.vocab_size)}, "w0")
    tokenizers.Tokenizer(words).save(str(folder / "tokenizer.json"))
    return folder


class Spoiled(ModelDrafter):
    def guess(self, nodes: list[foretree.Node]) -> list[list[tuple[int, float]]]:
        return [
            [
                (token if random.Random(node.position).random() < ACCEPTANCE else token ^ 1, ACCEPTANCE)
                for token, _ in guesses[:1]
            ]
            for node, guesses in zip(nodes, super().guess(nodes), strict=True)
        ]


def tokens_per_second(generate: Callable[[int], object]) -> float:
    """The time for one token is taken off, which leaves decoding. The first runs compile and capture."""

    def seconds(count: int) -> float:
        start = time.perf_counter()
        generate(count)
        return time.perf_counter() - start

    whole = min(seconds(NEW_TOKENS) for _ in range(4))
    return (NEW_TOKENS - 1) / (whole - min(seconds(1) for _ in range(3)))


def time_transformers(checkpoint: Path | str, prompt: list[int], device: str) -> float:
    """On a GPU, generate compiles the model when it has a static cache."""
    dtype = torch.float16 if device == "cuda" else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=dtype).to(device)
    ids = torch.tensor([prompt], device=device)
    settings = {"do_sample": False, "cache_implementation": "static"}
    return tokens_per_second(
        lambda count: model.generate(ids, min_new_tokens=count, max_new_tokens=count, **settings).cpu()
    )


def time_ours(bundle: Path, backend: str, prompt: list[int], scripted: bool) -> dict[str, float]:
    with foretree.load(bundle, backend=backend) as model:
        drafter = Spoiled(internals_of(model).registry.neural.runner) if scripted else "auto"
        options = {"ignore_eos": True, "temperature": 1000 if scripted else 0, "seed": 1}
        results = []

        def generate(count: int, drafter: object) -> None:
            model.reset()  # so that no drafter has seen the answer
            results.append(model.generate(prompt, max_tokens=count, drafter=drafter, **options))

        plain = tokens_per_second(lambda count: generate(count, "off"))
        drafted = tokens_per_second(lambda count: generate(count, drafter))
        rounds = [result.stats.rounds for result in results if result.stats.rounds > 1][-1]
        return {"plain": plain, "speculative": drafted, "tokens_per_round": (NEW_TOKENS - 1) / (rounds - 1)}


def passed(tests: subprocess.Popen, deadline: float) -> bool:
    try:
        return tests.wait(max(0, deadline - time.monotonic())) == 0
    except subprocess.TimeoutExpired:
        tests.send_signal(signal.SIGINT)  # so that pytest still reports what it has run
        tests.wait()
        return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backend", nargs="+", default=["cuda", "tensorrt"], help="onnx tries this script on a CPU")
    parser.add_argument("--model", help="a checkpoint's folder, in place of random weights")
    parser.add_argument("--draft", help="required with --model")
    parser.add_argument("--size", choices=SIZES, default="real")
    parser.add_argument("--quant", default="none", choices=["int4", "int8", "none"])
    parser.add_argument(
        "--test-seconds", type=int, default=270, help="after which the tests are cut short, and count as failed"
    )
    parser.add_argument("--skip-tests", action="store_true")
    args = parser.parse_args()
    if bool(args.model) != bool(args.draft):
        parser.error("--model and --draft go together")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu" and args.backend != ["onnx"]:
        sys.exit("torch sees no GPU, so there is no peer to race")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    # The tests run beside the export, and end before anything is timed.
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "--maxfail=10"]
    deadline = time.monotonic() + args.test_seconds
    tests = None if args.skip_tests else subprocess.Popen(command, cwd=Path(__file__).parents[1])
    with tempfile.TemporaryDirectory() as folder:
        work, scripted = Path(folder), not args.model
        pair = [args.model, args.draft]
        if scripted:
            pair = [random_checkpoint(work / str(at), sizes, device) for at, sizes in enumerate(SIZES[args.size])]
        bundle = export(
            pair[0], work / "bundle", draft=pair[1], quant=args.quant, backend="onnx", context=CONTEXT, progress=False
        )
        failed = bool(tests) and not passed(tests, deadline)
        prompt = random.Random(0).choices(range(3, 500), k=PROMPT_TOKENS)
        if not scripted:
            text = "Explain step by step how a refrigerator works, and why it warms the kitchen."
            prompt = transformers.AutoTokenizer.from_pretrained(args.model)(text)["input_ids"]
        peer = time_transformers(pair[0], prompt, device)
        name = torch.cuda.get_device_name() if device == "cuda" else "cpu"
        weights = f"random weights, acceptance scripted at {ACCEPTANCE}" if scripted else args.model
        print(json.dumps({"device": name, "weights": weights, "quant": args.quant, "transformers": peer}), flush=True)
        for backend in args.backend:
            try:
                rates = time_ours(bundle, backend, prompt, scripted)
            except foretree.ForetreeError as error:
                failed = True
                print(json.dumps({"backend": backend, "error": str(error)}), flush=True)
                continue
            ratios = {
                "plain_over_transformers": rates["plain"] / peer,
                "speculation": rates["speculative"] / rates["plain"],
            }
            print(json.dumps({"backend": backend} | rates | ratios), flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
