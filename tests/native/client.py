"""The C interface from Python, through driver.cpp; and seeded requests for it."""

import contextlib
import json
import math
import subprocess
import types

import numpy as np
import pytest

from support import PROMPT, SPECIAL

STATUSES = ["OK", "INVALID_ARGUMENT", "BAD_FILE", "UNSUPPORTED", "TOO_LONG", "BUSY", "NO_MEMORY", "FAILED"]
WORDS = [*PROMPT.split(), " ", " ", " ", "\n", "è", "日本語", "🙂", *SPECIAL]


def under(*builds):
    return pytest.mark.parametrize("build", builds, indirect=True)


class Refused(Exception):
    """Its message begins with the status."""


class Native:
    def __init__(self, process):
        self._process = process

    def call(self, name, **arguments):
        print(json.dumps({"call": name, **arguments}, default=str), file=self._process.stdin, flush=True)
        line = self._process.stdout.readline()
        assert line, "the driver has crashed"
        if "error" in (answer := json.loads(line)):
            raise Refused(f"{STATUSES[answer['status']]}: {answer['error']}")
        return answer["value"]

    def load(self, bundle, **options):
        return types.SimpleNamespace(**self.call("load", bundle=bundle, **options))

    def tokenize(self, prompt, **options):
        return self.call("tokenize", prompt=prompt, **options)

    def generate(self, prompt, logit_bias=None, **options):
        biases = {token: None if bias == -math.inf else bias for token, bias in (logit_bias or {}).items()}
        result = types.SimpleNamespace(**self.call("generate", prompt=prompt, logit_bias=biases, **options))
        assert "".join(text for text, _ in result.chunks) == result.text
        assert [token for _, tokens in result.chunks for token in tokens] == result.tokens
        return result


@contextlib.contextmanager
def started(build):
    with subprocess.Popen([build / "driver"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, encoding="utf-8") as own:
        yield Native(own)
    assert own.returncode == 0  # a sanitizer reports leaks and races at the end


def outcome(result):
    return result.tokens, result.text, result.finish_reason, result.lossy


def in_python(model, prompt, mask=None, **options):
    """With no drafter; and with driver.cpp's mask as a logits processor."""
    start = len(model.tokenize(prompt))

    def masking(tokens, logits):
        shift = len(tokens) - start + (tokens[-1] if len(tokens) > start else 0)
        return np.where((np.arange(len(logits)) + shift) % mask, logits, -np.inf)

    return model.generate(prompt, **options | {"drafter": "off", "logits_processor": mask and masking})


def random_request(chooser, model, earlier):
    """`earlier` are the tokens of the last prompt and its output, which a next turn shares a part of."""

    def text(most):
        return "".join(chooser.choices(WORDS, k=chooser.randint(1, most)))

    def tokens(count):
        return chooser.choices(range(3, 260), k=count)

    roles = ["system"] * chooser.randrange(2) + ["user", "assistant"] * chooser.randrange(2) + ["user"]
    prompt = chooser.choice(
        [
            text(25),
            [{"role": role, "content": text(6)} for role in roles],
            tokens(chooser.choice([1, 2, 31, 33, 128, 129, 200, model.context - 7, model.context])),
            tokens(5) * 8,
            (earlier[: chooser.choice([None, chooser.randint(0, len(earlier))])] + tokens(3))[: model.context],
        ]
    )
    options = {"max_tokens": chooser.choice([0, 1, 2, 9, 25, 25, 40, 70]), "seed": chooser.getrandbits(64)}
    choices = {
        "top_k": [1, 5, 40, 1000],
        "top_p": [0.3, 0.9],
        "min_p": [0.02, 0.3],
        "repetition_penalty": [0.6, 1.3],
        "frequency_penalty": [-1.0, 0.4],
        "presence_penalty": [-1.5, 0.7],
        "logit_bias": [{token: chooser.choice([-math.inf, -2.0, 4.5]) for token in tokens(6)}, {0: 5.0}, {1: 7.0}],
        "stop_token_ids": [tokens(4)],
        "ignore_eos": [True],
        "mask": [2, 7],
        "drafter": ["off"],
    }
    options |= {name: chooser.choice(values) for name, values in choices.items() if chooser.random() < 0.2}
    options["temperature"] = chooser.choice([0, 0, 0.3, 1.0, 4.0])
    if chooser.random() < 0.3 and (written := in_python(model, prompt, **options).text):  # one that does occur
        start = chooser.randrange(len(written))
        found = written[start : start + chooser.randint(1, 4)].replace("\0", "") or "a"
        options["stop"] = [found, found[0] + "never", chooser.choice(SPECIAL)]
    return prompt, options
