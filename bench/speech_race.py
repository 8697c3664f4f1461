"""Whisper from file to text, beside faster-whisper, and each one's word error rate.

All decode greedily with timestamps, detect the language, and do not condition on earlier text.
A recording's true text is in a file of the same name that ends in .txt. It needs faster-whisper and jiwer.
"""

import argparse
import re
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from turns import Runner, require_same_text, take_turns

import foretree
from foretree.bench.machine import describe_machine, machine_facts
from foretree.cli.tables import print_table


def ours(model: foretree.Model, drafter: str) -> Runner:
    def transcribe(path: Path) -> Iterator[tuple[str, int]]:
        model.reset()  # or it would have heard this recording before
        transcript = model.transcribe(path, drafter=drafter)
        yield transcript.text, sum(len(segment.tokens) for segment in transcript.segments)

    return transcribe


def faster_whisper(folder: Path, threads: int) -> dict[str, Runner]:
    """The batched form first cuts the recording at its pauses."""
    from faster_whisper import BatchedInferencePipeline, WhisperModel

    model = WhisperModel(str(folder), device="cpu", compute_type="int8", cpu_threads=threads)

    def runner(pipeline: WhisperModel | BatchedInferencePipeline) -> Runner:
        settings = {"beam_size": 1, "temperature": 0, "condition_on_previous_text": False, "without_timestamps": False}
        return lambda path: ((own.text, len(own.tokens)) for own in pipeline.transcribe(str(path), **settings)[0])

    return {"faster-whisper": runner(model), "faster-whisper, batched": runner(BatchedInferencePipeline(model))}


def words_of(text: str) -> str:
    return " ".join(re.findall(r"\w+", re.sub("['’]", "", text.lower())))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("recordings", type=Path, nargs="+")
    parser.add_argument("--ctranslate2", type=Path, metavar="FOLDER", help="the same checkpoint, converted")
    parser.add_argument("--beside", type=Path, nargs="+", default=[], metavar="BUNDLE", help="of other bits, say")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    import jiwer

    runners = faster_whisper(args.ctranslate2, args.threads) if args.ctranslate2 else {}
    with ExitStack() as stack:
        model, *others = (
            stack.enter_context(foretree.load(own, threads=args.threads)) for own in [args.bundle, *args.beside]
        )
        print(describe_machine(machine_facts(model)), flush=True)
        runners |= {"foretree": ours(model, "off"), "foretree+auto": ours(model, "auto")}
        runners |= {path.name: ours(other, "auto") for path, other in zip(args.beside, others, strict=True)}
        answers = take_turns(runners, recordings := args.recordings * args.repeats)
    truth = [words_of(path.with_suffix(".txt").read_text("utf-8-sig")) for path in recordings]
    seconds = {name: sum(answer.seconds for answer in own) / len(own) for name, own in answers.items()}
    lines, base = [["", "seconds", "ratio", "word errors"]], next(iter(seconds.values()))
    for name, own in answers.items():
        errors = jiwer.wer(truth, [words_of(answer.text) for answer in own])
        lines.append([name, f"{seconds[name]:.2f}", f"{base / seconds[name]:.2f}x", f"{errors:.2%}"])
    print_table(lines)
    require_same_text(answers)


if __name__ == "__main__":
    main()
