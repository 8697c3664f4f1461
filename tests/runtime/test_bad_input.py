import json
import random
import shutil

import numpy as np
import pytest

import foretree
from foretree import ForetreeError
from support import CONTEXT, PROMPT, VOCABULARY, Oracle, edit_json


def nested(depth):
    return {"role": "user", "content": "x", "extra": json.loads("[" * depth + "]" * depth)}


@pytest.mark.parametrize(
    ("prompt", "complaint"),
    [
        ("", "empty"),
        ([], "empty"),
        ([5] * (CONTEXT + 1), f"{CONTEXT + 1} tokens.*context of {CONTEXT}"),
        ([5, VOCABULARY], f"from 0 to {VOCABULARY - 1}, not {VOCABULARY}"),
        ([-1], "not -1"),
        ([1.5], "whole number"),
        ([True], "whole number"),
        (["text"], "whole number"),
        (np.zeros((2, 2), int), "must be a list"),
        (None, "must be a list"),
        (b"bytes", "must be a list"),
        ({"role": "user", "content": "x"}, "must be a list"),
        ("half a pair \ud83d", "not valid Unicode"),
        ([{"content": "x"}], "role"),
        ([{"role": "user"}], "content must be text"),
        ([{"role": "user", "content": [{"type": "image"}]}], "only text"),
        ([nested(100)], "nested"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_prompts(model, prompt, complaint):
    for call in model.generate, model.stream:
        with pytest.raises(ForetreeError, match=complaint):
            call(prompt)


@pytest.mark.parametrize(
    ("name", "values"),
    {
        "max_tokens": [-1, 1.5, "9", True],
        "temperature": [-0.1, float("nan"), float("inf"), "hot", 10**400],
        "seed": [2**64, 0.5],
        "top_k": [-2, 1.0],
        "top_p": [0, 1.1],
        "min_p": [-0.1, 2],
        "stop": ["", [3], 3],
        "stop_token_ids": [[VOCABULARY], 3],
        "ignore_eos": ["yes"],
        "repetition_penalty": [0, -1],
        "frequency_penalty": [2.5],
        "presence_penalty": [float("nan")],
        "logit_bias": [
            {VOCABULARY: 1},
            {1: float("nan")},
            {"a": 1},
            [1],
            dict.fromkeys(range(VOCABULARY), float("-inf")),
        ],
        "logprobs": [-1, VOCABULARY + 1],
        "tree": [(0,), (4, 4, 4), 3],
        "drafter": ["eagle", 3, None, [Oracle([]), Oracle([])]],
        "temprature": [1],
    }.items(),
)
def test_options(model, name, values):
    for value in values:
        with pytest.raises(ForetreeError, match=name):
            model.stream(PROMPT, **{name: value})


def test_what_is_allowed(model):
    options = {"max_tokens": np.int64(3), "temperature": np.float32(0), "top_k": -1, "seed": None, "stop": "zzz"}
    assert model.generate(np.array([5, 6]), **options).tokens == model.generate((5, 6), max_tokens=3).tokens
    assert model.tokenize([nested(30)]) == model.tokenize([{"role": "user", "content": "x"}])
    assert model.score([5]) == []


@pytest.mark.parametrize("tokens", [[], [VOCABULARY], [1] * (CONTEXT + 1), "text"], ids=len)
def test_score(model, tokens):
    with pytest.raises(ForetreeError):
        model.score(tokens)


@pytest.mark.parametrize(
    ("name", "value"),
    [("threads", 0), ("context", 0), ("context", CONTEXT + 1), ("backend", "tpu"), ("max_sequences", 9)],
)
def test_load_arguments(bundle, name, value):
    with pytest.raises(ForetreeError, match=f"{name}.*{value}"):
        foretree.load(bundle, **{name: value})


def test_an_unknown_instruction_set(bundle, monkeypatch):
    monkeypatch.setenv("FORETREE_ISA", "mmx")
    with pytest.raises(ForetreeError, match=r"mmx.*scalar"):
        foretree.load(bundle)


def test_what_is_no_bundle(tmp_path, checkpoint):
    for path, complaint in (
        (tmp_path / "absent", "no bundle at"),
        (checkpoint, "not a bundle"),
        (None, "must be a path"),
    ):
        with pytest.raises(ForetreeError, match=complaint):
            foretree.load(path)


def test_a_newer_bundle(own_bundle):
    edit_json(own_bundle / "manifest.json", format=99, target="reshaped")
    with pytest.raises(ForetreeError, match=r"format 99.*upgrade"):
        foretree.load(own_bundle)


@pytest.mark.parametrize("harm", ["missing", "cut", "changed"])
def test_each_damaged_file_is_named(own_bundle, harm):
    for path in sorted(path for path in own_bundle.rglob("*") if path.is_file()):
        whole = path.read_bytes()
        path.unlink()
        if harm != "missing":
            path.write_bytes(whole[:-9] if harm == "cut" else b"?" + whole[1:])
        with pytest.raises(ForetreeError, match=path.name):
            foretree.load(own_bundle)
        path.write_bytes(whole)


@pytest.mark.parametrize("name", ["../outside", "/etc/passwd"])
def test_paths_stay_inside_the_bundle(own_bundle, name):
    edit_json(own_bundle / "manifest.json", files={name: {"size": 1, "sha256": ""}})
    with pytest.raises(ForetreeError, match="leaves the bundle"):
        foretree.load(own_bundle)


def leaves(document):
    for key, value in document.items() if isinstance(document, dict) else enumerate(document):
        yield document, key
        if isinstance(value, dict | list):
            yield from leaves(value)


@pytest.mark.slow
def test_any_edit_of_the_manifest_runs_or_gets_an_error(own_bundle):
    path, chooser, refused = own_bundle / "manifest.json", random.Random(0), 0
    original = path.read_text()
    for _ in range(500):
        document = json.loads(original)
        holder, key = chooser.choice(list(leaves(document)))
        holder[key] = chooser.choice([None, 0, 1, 7, 64, 10**6, 10**30, "rows", "int8", "float32", [], {}, [3]])
        path.write_text(json.dumps(document))
        try:
            with foretree.load(own_bundle, threads=1) as model:
                model.generate(PROMPT, max_tokens=6, tree=(2, 1), temperature=1)
        except ForetreeError as error:
            assert "\n" not in str(error)
            refused += 1
    assert refused > 330


def test_a_bundle_can_be_moved_and_is_never_written_to(own_bundle, model, tmp_path):
    moved = shutil.move(own_bundle, tmp_path / "ünï code")
    before = {path: path.stat().st_mtime_ns for path in moved.rglob("*")}
    with foretree.load(moved) as loaded:
        assert loaded.generate(PROMPT, max_tokens=9).tokens == model.generate(PROMPT, max_tokens=9).tokens
    assert {path: path.stat().st_mtime_ns for path in moved.rglob("*")} == before
