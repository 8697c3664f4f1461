"""A program written against release 02fe071. It must never need an edit.

Each function reads the files that the release stored, and returns what a user would see.
"""

import asyncio
import contextlib
import dataclasses
import io
import json
import threading
import weakref

import foretree
from foretree.cli import main

PROMPT = [(7 * at) % 280 + 3 for at in range(45)]
CHAT = [{"role": "system", "content": "that <|end|>"}, {"role": "user", "content": "the cat è 日本語"}]
LENGTH = {"max_tokens": 20, "ignore_eos": True}
SAMPLING = [
    {"temperature": 0},
    {"temperature": 1.1, "seed": -3},
    {"temperature": 0.8, "seed": 1, "top_k": 30, "top_p": 0.8, "min_p": 0.02},
    {"repetition_penalty": 1.4, "presence_penalty": 0.7, "frequency_penalty": -0.2, "logit_bias": {"41": 3}},
]
CONSTRAINTS = [
    {"regex": "[a-t]{4,9} [0-9]"},
    {"grammar": 'root ::= "(" [a-c]+ ")"', "max_tokens": 9},
    {"json_schema": {"type": "array", "items": {"enum": ["cat", 7]}, "minItems": 2, "maxItems": 3}},
]
TRAINING = {"kind": "eagle3", "prompts": ["the cat", "a hat", "on that mat"], "quant": "int8", "progress": False}


def seen(result):
    return [result.tokens, result.text, result.finish_reason]


def drafts(folder):
    """Fixed trees, so that the counts of accepted tokens show that the draft's own files are read as before."""
    found = []
    for name in "pair", "foreign", "eagle3", "skip":
        with foretree.load(folder / name, threads=2) as model:
            for options in [*SAMPLING, {"temperature": 20, "seed": 5}]:
                result = model.generate(PROMPT, drafter="model", tree=(2, 1, 1), **LENGTH, **options)
                found.append([*seen(result), result.stats.accepted, seen(model.generate(PROMPT, **LENGTH, **options))])
    return found


def rules(folder):
    """Under the block rules, how many random numbers a round uses depends on how the CPU rounds. So they run greedy."""
    names = {"token": 1.5, "specinfer": 1.5, "recursive": 1.5, "block": 0, "traversal": 0, "multipath": 0, "delayed": 0}
    with foretree.load(folder / "eagle3") as model:
        return [seen(model.generate(PROMPT, temperature=names[name], seed=2, verify=name, **LENGTH)) for name in names]


def text(folder):
    async def streamed():
        return "".join([chunk.text async for chunk in model.astream(CHAT, cancel=threading.Event(), **LENGTH)])

    with foretree.load(folder / "pair", context=200, max_sequences=3, corpus=["the cat sat"]) as model:
        whole = model.generate(CHAT, logprobs=2, **LENGTH)
        return [
            [model.backend, model.passed_over, model.context, model.tokenize(CHAT)],
            [seen(whole), [list(entry) for entry in whole.logprobs], asyncio.run(streamed())],
            seen(model.generate(CHAT, stop=whole.text[5:8], stop_token_ids=[9], **LENGTH)),
            [seen(model.generate("the", temperature=1, seed=4, **constraint)) for constraint in CONSTRAINTS],
            [round(score, 2) for score in model.score(PROMPT[:6])],
            dataclasses.astuple(foretree.Stats(1, 2, 3, 4, 5, 6.0, 7.0))[:7],
        ]


def prefixes(folder):
    found = []
    for name, backend in ("pair", "cpu"), ("pair", "onnx"), ("foreign", "cpu"), ("eagle3", "cpu"):
        with foretree.load(folder / name, backend=backend) as model:
            model.load_prefix(folder / f"{name}-{backend}.prefix")
            result = model.generate([*PROMPT, 5], drafter="model", tree=(2, 1), max_tokens=9, temperature=20, seed=0)
            found.append([result.tokens, result.stats.reused_tokens, result.stats.accepted])
            model.reset()
            found.append(model.generate(PROMPT, max_tokens=1).stats.reused_tokens)
    return found


def drafter_state(folder):
    found = []
    for name in "history", "ngram", "recycling":
        with foretree.load(folder / "pair", drafter_state=folder / "state") as model:
            found.append(model.generate(PROMPT, drafter=name, tree=(2, 1), **LENGTH).stats.accepted)
    return found


class Watcher(foretree.Drafter):
    """Uses every member that the release documented."""

    name, needs_top, trust = "watcher", True, 2.0

    def __init__(self):
        self.notes, self.lag = [], weakref.WeakKeyDictionary()

    def lag_seconds(self, sequence):
        return self.lag.setdefault(sequence, 3) * 1e-6

    def catch_up(self, sequence):
        self.lag[sequence] -= 1

    def step_seconds(self, nodes):
        return 0.0

    def guess(self, nodes):
        return [[(node.ending(2)[0], 0.4)] for node in nodes]

    def probes(self, root):
        return [[8, 9]]

    def observe(self, root, emitted):
        for node in root.rows():
            assert node.verified and 0 <= node.reach <= 1
            assert node.parent is None or node.parent.children[node.token] is node
            self.notes.append([node.position, node.depth, node.path(), [token for token, _ in node.top], emitted])

    def finish(self, sequence):
        self.notes.append([list(sequence.tokens), sequence.prompt_length, sequence.options.max_tokens])


def own_drafter(folder):
    with foretree.load(folder / "pair") as model:
        model.generate(PROMPT, drafter=(watcher := Watcher()), tree=(1, 1), max_tokens=5)
    return watcher.notes


def commands(folder):
    def output(*words):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            assert main(list(map(str, words))) == 0
        return printed.getvalue()

    flags = "--chat --max-tokens 9 --temperature 0.7 --seed 3 --drafter suffix,model --tree 2,1 --threads 1"
    manifest = json.loads(output("inspect", folder / "eagle3", "--verify", "--json"))
    return [
        output("generate", folder / "pair", "the cat", *flags.split(), "--prefix", folder / "pair-cpu.prefix"),
        [manifest[key] for key in ("format", "quant", "widths", "max_picks", "target", "draft", "memory")],
    ]


PARTS = [drafts, rules, text, prefixes, drafter_state, own_drafter, commands]
