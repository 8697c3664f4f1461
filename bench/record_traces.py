"""Records what each drafter proposes at every token of some answers, for the policy's replay test.

A trace holds no text. At each position the right token is 0, the wrong ones count from 1, and a chance is in percent.
"""

import argparse
import gzip
import itertools
import json
from pathlib import Path
from typing import Any

import foretree
from foretree.export.tuning.prompts import everyday_prompts
from foretree.runtime.drafters.registry import TABLES
from foretree.runtime.model import internals_of

FOLLOW_UP = "Here is a text:\n\n{}\n\nWrite it again in a more formal tone."


class Recorder(foretree.Drafter):
    """Keeps another drafter's guesses to itself, so that every round has one token."""

    def __init__(self, inner: foretree.Drafter) -> None:
        self.inner, self.needs_top, self.guesses = inner, inner.needs_top, {}
        for method in "observe", "finish", "lag_seconds", "catch_up":
            setattr(self, method, getattr(inner, method))

    @property
    def name(self) -> str:
        return self.inner.name

    def guess(self, nodes: list[foretree.Node]) -> list[list[tuple[int, float]]]:
        for node, guesses in zip(nodes, self.inner.guess(nodes), strict=True):
            self.guesses[node.position + 1 - node.sequence.prompt_length] = guesses
        return [[] for _ in nodes]


def record(model: foretree.Model, prompt: str, **options: Any) -> tuple[dict[str, Any], str]:
    registry, messages = internals_of(model).registry, [{"role": "user", "content": prompt}]
    names = ["suffix", "history", *(["model"] if registry.neural else TABLES)]
    recorders = [Recorder(registry.drafters[name]) for name in names]
    result, positions = model.generate(messages, drafter=recorders, tree=(1,), seed=0, **options), []
    for at, token in enumerate(result.tokens):
        numbers = {token: 0}
        positions.append(
            {
                recorder.name: [
                    [numbers.setdefault(guess, len(numbers)), round(100 * chance)]
                    for guess, chance in recorder.guesses.get(at, [])
                    if chance > 0.005
                ]
                for recorder in recorders
            }
        )
    return {"prompt_length": result.stats.prompt_tokens, "positions": positions}, result.text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("output", type=Path, help="a .json.gz file")
    parser.add_argument("--answers", type=int, default=8)
    parser.add_argument("--max-tokens", type=int, default=80)
    parser.add_argument("--temperature", type=float, default=0)
    args = parser.parse_args()
    traces, text, prompts = [], "", itertools.islice(everyday_prompts(), 1, None, 3)
    with foretree.load(args.bundle) as model:
        for index in range(args.answers):
            prompt = FOLLOW_UP.format(text) if index % 4 == 3 else next(prompts)
            trace, text = record(model, prompt, max_tokens=args.max_tokens, temperature=args.temperature)
            traces.append(trace)
    args.output.write_bytes(gzip.compress(json.dumps(traces, separators=(",", ":")).encode(), mtime=0))


if __name__ == "__main__":
    main()
