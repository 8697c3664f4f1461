"""SmolVLM beside llama.cpp's server: a picture and a question, and then a second question about it."""

import argparse
import base64
import mimetypes
import statistics
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import peers
from turns import decode_rate, pieces_of, require_same_text, take_turns

import foretree
from foretree.bench.machine import describe_machine, machine_facts
from foretree.cli.tables import print_table

QUESTIONS = ["Describe this picture in detail.", "Write a short story about this picture."]


def messages_of(picture: Path, question: str) -> list[dict[str, Any]]:
    url = f"data:{mimetypes.guess_type(picture)[0]};base64,{base64.b64encode(picture.read_bytes()).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    return [{"role": "user", "content": parts}]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("pictures", type=Path, nargs="+")
    parser.add_argument("--llama-server", type=Path, default="llama-server", metavar="PROGRAM")
    parser.add_argument("--gguf", type=Path, help="the same model, for llama.cpp")
    parser.add_argument("--mmproj", type=Path, help="its encoder, for llama.cpp")
    parser.add_argument("--max-tokens", type=int, default=100)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()

    with ExitStack() as stack:
        settings, runners = peers.Settings(args.threads, 4096, args.max_tokens, 0), {}
        if args.gguf:
            given = args.llama_server, args.gguf, None, False
            runners["llama"] = peers.llama_cpp(stack, settings, *given, "--mmproj", str(args.mmproj))
        plain, drafted = (stack.enter_context(foretree.load(args.bundle, threads=args.threads)) for _ in range(2))
        print(describe_machine(machine_facts(plain)), flush=True)
        options = {"max_tokens": args.max_tokens, "temperature": 0}
        runners["foretree"] = lambda messages: pieces_of(plain.stream(messages, drafter="off", **options))
        runners["foretree+auto"] = lambda messages: pieces_of(drafted.stream(messages, **options))
        take_turns(runners, [[{"role": "user", "content": "Name a colour."}]])
        answers = take_turns(runners, [messages_of(path, own) for path in args.pictures for own in QUESTIONS])
    firsts = {
        name: [statistics.fmean(answer.first_seconds for answer in own[at::2]) for at in range(2)]
        for name, own in answers.items()
    }
    lines, base = [["", "first token", "ratio", "second question", "tokens/s", "ratio"]], next(iter(answers))
    for name, (first, second) in firsts.items():
        rate = decode_rate(answers[name])
        waits = [f"{first:.2f} s", f"{firsts[base][0] / first:.2f}x", f"{second:.2f} s"]
        lines.append([name, *waits, f"{rate:.1f}", f"{rate / decode_rate(answers[base]):.2f}x"])
    print_table(lines)
    require_same_text(answers)


if __name__ == "__main__":
    main()
