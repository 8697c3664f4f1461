"""Holds a real checkpoint, exported unquantized, to transformers: prompt tokens, greedy text and log-probabilities.

Foretree drafts as it does by default. The status is 1 if anything differs.
"""

import argparse
import tempfile

import numpy as np
import torch
import transformers

import foretree
from foretree.export import export

QUESTIONS = [
    "Why is the sky blue?",
    "Write a Python function that merges two sorted lists.",
    "In 1969, what was 12 * 12?  Explain briefly, s'il vous plaît 🙂",
    "Write this out again, with any repeats removed: " + ", ".join(str(n * n % 97) for n in range(90)),
]
TOLERANCE = 0.01  # of a log-probability


def agrees(model: foretree.Model, reference: transformers.PreTrainedModel, prompt: list[int], count: int) -> bool:
    tokens = reference.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)[0]
    expected = reference(tokens[None, :-1]).logits[0].log_softmax(1).gather(1, tokens[1:, None])[:, 0]
    error = np.abs(model.score(tokens.tolist()) - expected.numpy()).max()
    result = model.generate(prompt, max_tokens=count)
    same = result.tokens == tokens[len(prompt) :].tolist()
    print(
        f"{len(prompt):4} tokens in, {len(result.tokens):3} out, {result.stats.accepted:3} of them drafted: "
        f"{'the same' if same else 'ANOTHER'} text, log-probabilities within {error:.1e}",
        flush=True,
    )
    return same and error < TOLERANCE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument(
        "--dtype",
        choices=["float32", "float64"],
        default="float32",
        help="of transformers; fp64 settles ties of experts",
    )
    args = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    with (
        tempfile.TemporaryDirectory() as folder,
        foretree.load(export(args.model, folder, quant="none", warm=0)) as model,
    ):
        reference = transformers.AutoModelForCausalLM.from_pretrained(
            args.model, dtype=args.dtype, experts_implementation="eager"
        )
        reference.requires_grad_(False)
        checks = []
        for question in QUESTIONS:
            chat = [{"role": "user", "content": question}]
            prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
            if model.tokenize(chat) != prompt:
                raise SystemExit(f"the prompt's tokens differ for {question!r}")
            checks.append(agrees(model, reference, prompt, args.max_tokens))
    raise SystemExit(not all(checks))


if __name__ == "__main__":
    main()
