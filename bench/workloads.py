"""Times what the race does not: editing, worst cases, further turns, JSON, batches and long contexts."""

import argparse
import json
import os
import random
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jsonschema

import foretree
from foretree.bench.prompts import BUILT_IN, read_cases
from foretree.runtime.model import internals_of

ROOT = Path(__file__).parents[1]
QUESTIONS = [case.prompt for case in read_cases(BUILT_IN)]
SHORT = [question for question in QUESTIONS if len(question) < 250]
FOREIGN = [
    "请用中文介绍一下长城的历史。",
    "Расскажи по-русски, как испечь хлеб.",
    "Kerro suomeksi, miten sauna lämmitetään.",
]
RECORDS = [
    "Order 4417 was placed by Helga Brandt of Bremen on 3 May. She bought two desk lamps for 58 euros and has paid.",
    "On 19 August, Omar Siddiqui from Leeds ordered five garden chairs (order 9021). The 140 euros are still unpaid.",
    "Yuki Mori, who lives in Osaka, paid 312 euros for one espresso machine on 7 January, under order number 2250.",
    "Order 7733: three wool blankets, 96 euros, unpaid. Customer: Carla Ruiz, Valencia. Date: 28 November.",
]
FIELDS = {"order_number": "integer", "customer_name": "string", "city": "string", "date": "string", "product": "string"}
FIELDS |= {"quantity": "integer", "total_euros": "number", "paid": "boolean"}
SCHEMA = {
    "type": "object",
    "properties": {name: {"type": kind} for name, kind in FIELDS.items()},
    "required": list(FIELDS),
    "additionalProperties": False,
}


def chat(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]


def long_text(model: foretree.Model, tokens: int) -> str:
    text = (ROOT / "LICENSE").read_text()
    text = " ".join((text + "".join(path.read_text() for path in sorted(ROOT.glob("docs/*.md")))).split())
    return model.detokenize(model.tokenize(text)[:tokens])


def compare(
    title: str, model: foretree.Model, prompts: list[Any], drafter: object = "auto", **options: Any
) -> list[foretree.Result]:
    """Plain and drafted runs take turns, in both orders, and each starts afresh."""
    runs: dict[bool, list[foretree.Result]] = {False: [], True: []}
    for at, prompt in enumerate(prompts):
        for drafting in (False, True) if at % 2 else (True, False):
            model.reset()
            runs[drafting].append(model.generate(prompt, drafter=drafter if drafting else "off", seed=1, **options))
    assert [run.tokens for run in runs[True]] == [run.tokens for run in runs[False]], "drafting changed the text"
    whole = {key: sum(run.stats.seconds for run in own) for key, own in runs.items()}
    first = {key: sum(run.stats.first_token_seconds for run in own) for key, own in runs.items()}
    decoding = (whole[False] - first[False]) / (whole[True] - first[True])
    print(f"{title:34} decoding {decoding:5.2f}x plain, whole requests {whole[False] / whole[True]:5.2f}x", flush=True)
    return runs[True]


class Wrong(foretree.Drafter):
    def guess(self, nodes: list[foretree.Node]) -> list[list[tuple[int, float]]]:
        return [[(random.randrange(40000, 49000), 0.9)] for _ in nodes]


def editing(load: Callable[..., foretree.Model]) -> None:
    edits = {
        "runtime/checks.py": "Rename `brief` to `shorten`",
        "runtime/execution/inputs.py": "Rename the class KernelInputs to CpuInputs",
    }
    prompts = [
        chat(f"{edit} in this file, and print the whole file.\n\n```python\n{(ROOT / name).read_text()}```")
        for name, edit in edits.items()
    ]
    with load() as model:
        model.generate(
            chat(long_text(model, 1300)), max_tokens=32
        )  # or whichever runs first pays for the cache's pages
        compare("editing a file", model, prompts, max_tokens=384)


def worst(load: Callable[..., foretree.Model]) -> None:
    prompts = list(map(chat, SHORT[:4]))
    with load() as model:
        compare("temperature 1.5", model, prompts, max_tokens=64, temperature=1.5)
        compare("other languages", model, list(map(chat, FOREIGN)), max_tokens=64)
        compare("a drafter that is always wrong", model, prompts * 3, Wrong(), max_tokens=64)
        compare(
            "1,500 tokens in and 16 out", model, [chat(long_text(model, 1470) + "\nSum this up.")] * 4, max_tokens=16
        )
    with load(threads=1) as model:
        compare("one thread", model, prompts, max_tokens=48)
    os.environ["FORETREE_ISA"] = "avx2"
    with load() as model:
        compare("AVX2 only", model, prompts, max_tokens=48)
    del os.environ["FORETREE_ISA"]


def usual(load: Callable[..., foretree.Model]) -> None:
    with load() as model:
        compare("short questions", model, list(map(chat, SHORT)), max_tokens=64)


def picked(load: Callable[..., foretree.Model]) -> None:
    """The best of several noisy figures flatters the hand-picked side, so each is a median of three."""
    trees = [(1, 1), (1, 1, 1), (1,) * 5, (2, 1, 1)]
    variants = [
        ("auto", None),
        ("model", (1, 1, 1)),
        ("suffix", (1,) * 6),
        *((("model", "suffix"), tree) for tree in trees),
    ]
    seconds: dict[str, dict[object, float]] = {}
    with load() as model:
        for case in read_cases(BUILT_IN):
            runs: dict[object, list[float]] = {variant: [] for variant in variants}
            for drafter, tree in variants * 3:
                internals_of(model).registry.drafters["history"].reset()
                stats = model.generate(chat(case.prompt), max_tokens=64, drafter=drafter, tree=tree).stats
                runs[drafter, tree].append(stats.seconds - stats.first_token_seconds)
            own = seconds.setdefault(case.task, dict.fromkeys(variants, 0.0))
            for variant, times in runs.items():
                own[variant] += statistics.median(times)
    for task, own in seconds.items():
        best = min(variants[1:], key=own.__getitem__)
        print(
            f"{task:10} auto is {own[best] / own['auto', None]:.2f}x as fast as the best hand-picked, {best}",
            flush=True,
        )


def turns(load: Callable[..., foretree.Model]) -> None:
    with load() as model:
        messages = chat(long_text(model, 1470) + "\nSum this up.")
        first = model.generate(messages, max_tokens=48)
        messages += [{"role": "assistant", "content": first.text}, *chat("And what does it say about patents?")]
        second = model.generate(messages, max_tokens=48).stats.first_token_seconds
        model.reset()
        cold = model.generate(messages, max_tokens=48).stats.first_token_seconds
    print(f"first token of a second turn: {second:.2f} s, {second / cold:.3f} of the cold {cold:.2f} s")


def extraction(load: Callable[..., foretree.Model]) -> None:
    with load() as model:
        prompts = [chat(f"Extract the order as JSON.\n\n{record}") for record in RECORDS]
        for result in compare("JSON under a schema", model, prompts, json_schema=SCHEMA, max_tokens=256):
            jsonschema.validate(json.loads(result.text), SCHEMA)


def assistant(load: Callable[..., foretree.Model]) -> None:
    def save_order(order_number: int, customer_name: str, city: str, product: str, quantity: int, paid: bool) -> None:
        """Stores a customer's order."""

    with load() as model:
        prompts = [chat(f"Save this order.\n\n{record}") for record in RECORDS]
        assert all(result.tool_calls for result in compare("a call of a function", model, prompts, tools=[save_order]))
        plain = [model.generate(chat(text), max_tokens=96, drafter="off").text for text in SHORT[:3]]
        for text, answer in zip(SHORT, plain, strict=False):
            words = [word if at % 10 else "thing" for at, word in enumerate(answer.split(" "), 1)]
            compare("no prediction", model, [chat(text)], max_tokens=96)
            compare("a tenth of the prediction wrong", model, [chat(text)], max_tokens=96, prediction=" ".join(words))


def batches(load: Callable[..., foretree.Model]) -> None:
    with load(max_sequences=8, context=1024) as model:

        def answer_all(clients: int, drafter: str) -> tuple[float, list[list[int]]]:
            model.reset()
            start = time.perf_counter()
            with ThreadPoolExecutor(clients) as pool:
                answers = list(
                    pool.map(lambda text: model.generate(chat(text), max_tokens=128, drafter=drafter).tokens, SHORT[:8])
                )
            return sum(map(len, answers)) / (time.perf_counter() - start), answers

        alone = answer_all(1, "auto")[1]
        for clients in 2, 4, 8:
            runs = [answer_all(clients, drafter) for drafter in ("off", "auto", "auto", "off")]
            assert all(answers == alone for _, answers in runs), "a neighbour changed the text"
            plain, drafted = (runs[0][0] + runs[3][0]) / 2, (runs[1][0] + runs[2][0]) / 2
            print(
                f"{clients} at once: {drafted:.1f} tokens a second, {drafted / plain:.2f}x plain batching",
                flush=True,
            )


def capacity(load: Callable[..., foretree.Model]) -> None:
    with load(context=512) as small, load(context=8192) as large:
        runs = [
            [model.generate(chat(text), max_tokens=32, drafter="off").stats.seconds for model in (small, large)]
            for text in SHORT
        ]
    print(f"with room for 8,192, a short chat takes {statistics.median(b / a for a, b in runs):.2f}x its time with 512")


WORKLOADS = {
    work.__name__: work for work in (editing, worst, usual, picked, turns, extraction, assistant, batches, capacity)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()

    def load(**settings: Any) -> foretree.Model:
        model = foretree.load(args.bundle, **{"threads": args.threads} | settings)
        model.generate(chat("Name some colours."), max_tokens=16)  # first touches of memory
        return model

    for name in args.only:
        WORKLOADS[name](load)


if __name__ == "__main__":
    main()
