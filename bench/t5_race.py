"""T5 beside CTranslate2, greedy: whole requests, which include the encoder, and decoding alone.

The prompts are Spec-Bench's translations and summaries. To make text that mostly copies its source,
each article's opening gets a few typing errors and is to be corrected. It needs ctranslate2.
"""

import argparse
import random
import re
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from race import chosen_prompts
from turns import Runner, decode_rate, pieces_of, require_same_text, take_turns, whole_rate

import foretree
from foretree.bench.machine import describe_machine, machine_facts
from foretree.cli.tables import print_table

OPENING_WORDS, ERRORS = 60, 2


def ctranslate2(folder: Path, threads: int, max_tokens: int) -> Runner:
    from ctranslate2 import Translator
    from tokenizers import Tokenizer

    translator = Translator(str(folder), device="cpu", compute_type="int8", intra_threads=threads)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))

    def answer(prompt: str) -> Iterator[tuple[str, int]]:
        steps = translator.generate_tokens(
            tokenizer.encode(prompt).tokens, max_decoding_length=max_tokens, max_input_length=0
        )
        return ((step.token, 1) for step in steps)

    return answer


def to_correct(article: str) -> str:
    """Whole sentences, with some words left out or written twice."""
    opening = re.match(rf"(\S+\s+){{{OPENING_WORDS}}}.*?[.!?](?=\s)", article.partition(": ")[2], re.DOTALL)
    words, chooser = (opening[0] if opening else article).split(), random.Random(0)
    for at in sorted(chooser.sample(range(1, len(words) - 1), ERRORS), reverse=True):
        words[at : at + 1] = chooser.choice([[], [words[at]] * 2])
    return f"Fix the grammar of this text, and change nothing else: {' '.join(words)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("prompts", type=Path, help="Spec-Bench's questions")
    parser.add_argument("--ctranslate2", type=Path, metavar="FOLDER", help="the same checkpoint, converted")
    parser.add_argument("--per-task", type=int, default=20, metavar="N")
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()

    cases = chosen_prompts(args.prompts, args.per_task)
    tasks = {
        name: [own[0]["content"] for task, own in cases if task == name] for name in ("translation", "summarization")
    }
    tasks["correction"] = list(map(to_correct, tasks["summarization"]))
    runners = {"ctranslate2": ctranslate2(args.ctranslate2, args.threads, args.max_tokens)} if args.ctranslate2 else {}
    with ExitStack() as stack:
        plain, drafted = (stack.enter_context(foretree.load(args.bundle, threads=args.threads)) for _ in range(2))
        print(describe_machine(machine_facts(plain)), flush=True)
        runners["foretree"] = lambda prompt: pieces_of(plain.stream(prompt, max_tokens=args.max_tokens, drafter="off"))
        runners["foretree+auto"] = lambda prompt: pieces_of(drafted.stream(prompt, max_tokens=args.max_tokens))
        lines = [["tokens/s", "", "whole", "ratio", "decoding", "ratio", "tokens"]]
        for task, prompts in tasks.items():
            drafted.reset()  # it has summarised these articles
            take_turns(runners, ["Name a colour."])
            require_same_text(answers := take_turns(runners, prompts))
            base = next(iter(answers.values()))
            for name, own in answers.items():
                figures = [(f"{rate(own):.1f}", f"{rate(own) / rate(base):.2f}x") for rate in (whole_rate, decode_rate)]
                lines.append([task, name, *figures[0], *figures[1], str(sum(answer.tokens for answer in own))])
    print_table(lines, left=2)


if __name__ == "__main__":
    main()
