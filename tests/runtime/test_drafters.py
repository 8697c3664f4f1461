"""What each built-in drafter guesses, and what is kept of it."""

import json
import random
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest

import foretree
from foretree.export import export
from foretree.export.tuning.prompts import everyday_prompts
from foretree.runtime.drafters.lookup.corpus import CorpusDrafter
from foretree.runtime.drafters.lookup.ngram import NgramDrafter
from foretree.runtime.drafters.lookup.prompt_lookup import CopyDrafter, LookupDrafter
from foretree.runtime.drafters.lookup.recycling import RecyclingDrafter
from foretree.runtime.drafters.lookup.suffix import MAX_HISTORY, HistoryDrafter
from foretree.runtime.model import internals_of
from foretree.runtime.tree import Node
from support import PROMPT, logits_of, on_every_backend, outcome, random_tokens, save, tiny_model, tiny_tokenizer

NAMES = ["history", "ngram", "recycling", "lookup", "copy", "lookahead", "jacobi", "trimmed", ["model", "phrases"]]
LONG = {"max_tokens": 80, "ignore_eos": True, "temperature": 0.6, "seed": 5}
CHAIN = (1, 1, 1)


class Text(SimpleNamespace):
    __hash__ = object.__hash__


def root_of(tokens, top=None):
    root = Node.root(Text(tokens=list(tokens), prompt_length=0))
    root.top = top and top + [(200 + at, 0.0) for at in range(8 - len(top))]
    return root


def tokens_guessed(drafter, node):
    return [token for token, chance in drafter.guess([node])[0] if chance]


@on_every_backend
@pytest.mark.parametrize("name", NAMES, ids=str)
@pytest.mark.parametrize("temperature", [0, 0.3])
def test_each_keeps_the_text_and_gets_something_right(model, name, temperature):
    options = LONG | {"temperature": temperature, "logprobs": 1}
    plain = model.generate(PROMPT, drafter="off", **options)
    for tree in None, (2, 1), (3, 1):
        drafted = model.generate(PROMPT, drafter=name, tree=tree, **options)
        assert outcome(drafted) == outcome(plain)
    assert drafted.stats.accepted > 3


@on_every_backend
def test_a_drafter_sees_the_targets_top_tokens_at_its_probes(model):
    seen = []

    class Prober(foretree.Drafter):
        needs_top = True

        def guess(self, nodes):
            return [[] for _ in nodes]

        def probes(self, root):
            return [[7, 8], [7, 9], [-1]]

        def observe(self, root, emitted):
            seen.extend((node.ending(999), node.top) for node in root.rows())

    model.generate(PROMPT, max_tokens=4, drafter=Prober(), temperature=2, seed=0)
    assert [text[-2:] for text, _ in seen[2:4]] == [[7, 8], [7, 9]]
    for text, top in seen:
        chances = np.exp(logits_of(model, text)[-1])
        assert [token for token, _ in top] == np.argsort(-chances)[:8].tolist()
        np.testing.assert_allclose([chance for _, chance in top], np.sort(chances / chances.sum())[:-9:-1], rtol=1e-3)


def test_lookup_copies_the_latest_match_and_copy_the_earliest_whole_one():
    root = root_of([1, 2, 3, 4, 5, 1, 2, 3, 6, 7, 1, 2, 3])
    for drafter, copied in (LookupDrafter(), [6, 7]), (CopyDrafter(), [4, 5]):
        assert tokens_guessed(drafter, root) + tokens_guessed(drafter, root.child(copied[0])) == copied
    assert (tokens_guessed(LookupDrafter(), root_of([3, 4, 3])), tokens_guessed(CopyDrafter(), root_of([3, 4, 3]))) == (
        [4],
        [],
    )


@pytest.mark.parametrize("seed", range(5))
def test_the_corpus_continues_the_longest_match(seed):
    chooser = random.Random(seed)
    documents = [chooser.choices(range(4), k=chooser.randrange(60)) for _ in range(5)]
    drafter = CorpusDrafter(documents)
    for _ in range(60):
        text = chooser.choices(range(5), k=3) + chooser.choice(documents)[: chooser.randrange(30)]
        following = (
            {
                document[at]
                for document in documents
                for at in range(size, len(document))
                if document[at - size : at] == text[-size:]
            }
            for size in range(15, 1, -1)
        )
        expected, guessed = next(filter(None, following), set()), set(tokens_guessed(drafter, root_of(text)))
        assert guessed <= expected and bool(guessed) == bool(expected)


def test_ngram_keeps_a_running_mean_and_prefers_longer_contexts():
    drafter = NgramDrafter(300)
    for top in [(5, 0.8), (6, 0.2)], [(6, 0.6), (7, 0.4)]:
        drafter.observe(root_of([1], top), [])
        drafter.finish(None)
    assert np.exp(drafter.logits([root_of([1])])[0][5:8]) * 1.5 == pytest.approx([0.4, 0.4, 0.2], abs=0.01)
    drafter.observe(root_of([3, 2, 1], [(9, 1.0)]), [])
    drafter.finish(None)
    assert tokens_guessed(drafter, root_of([3, 2, 1]))[0] == 9
    assert (tokens_guessed(drafter, root_of([2])), drafter.logits([root_of([2])])) == ([], [None])


def test_recycling_learns_from_rejected_nodes_too():
    drafter, root = RecyclingDrafter(300), root_of([1], [(5, 0.9)])
    root.child(2).verified, root.child(2).top = True, root_of([2], [(8, 0.5), (9, 0.4)]).top
    drafter.observe(root, [5])
    assert [tokens_guessed(drafter, root_of([token])) for token in (1, 2, 3)] == [[5], [8, 9], []]


def test_the_history_is_bounded_and_keeps_the_newest():
    drafter = HistoryDrafter()
    for seed in range(9):
        drafter.finish(Text(tokens=random_tokens(5000, seed), prompt_length=0))
    assert len(drafter.state()["tokens"]) <= MAX_HISTORY
    assert tokens_guessed(drafter, root_of(random_tokens(5000, 8)[:20])) == [random_tokens(5000, 8)[20]]


def test_a_corpus_of_files_as_people_save_them(bundle, tmp_path):
    text = "one line\nand then another line\nof the corpus"
    (tmp_path / "notes.txt").write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    with foretree.load(bundle, corpus=[tmp_path / "notes.txt", "", "more text"]) as model:
        regex = text.removeprefix("one l")
        result = model.generate("one l", regex=regex, drafter="corpus", tree=CHAIN)
        assert result.text == regex
        assert tokens_guessed(
            internals_of(model).registry.drafters["corpus"], root_of(model.tokenize("one line"))
        ) == model.tokenize("\n")
    with pytest.raises(foretree.ForetreeError, match=r"cannot read .*absent"):
        foretree.load(bundle, corpus=tmp_path / "absent")
    with pytest.raises(foretree.ForetreeError, match="corpus must hold"):
        foretree.load(bundle, corpus=[3])


@pytest.mark.parametrize("name", ["history", "ngram", "recycling"])
def test_what_is_learned_lasts_only_if_it_is_saved(bundle, model, tmp_path, name):
    def accepted(model):
        return model.generate(PROMPT, drafter=name, tree=(3, 1), **LONG).stats.accepted

    before = {path: path.read_bytes() for path in bundle.rglob("*.*")}
    cold = accepted(model)
    model.save_drafter_state(tmp_path / "state")
    assert (warm := accepted(model)) > cold + 5
    model.reset()
    assert accepted(model) == cold
    with foretree.load(bundle, drafter_state=tmp_path / "state") as restored:
        assert accepted(restored) == warm
        restored.reset()
        assert accepted(restored) == warm
    assert list(tmp_path.iterdir()) == [tmp_path / "state"]
    assert before == {path: path.read_bytes() for path in bundle.rglob("*.*")}


def test_a_bad_state_file_is_named_and_no_other_file_is_overwritten(bundle, model, tmp_path):
    model.generate(PROMPT, **LONG)
    model.save_drafter_state(path := tmp_path / "state")
    whole = path.read_bytes()

    def rewritten(**header):
        path.write_bytes(whole)
        with zipfile.ZipFile(path) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
        with zipfile.ZipFile(path, "w") as archive:
            for name, data in members.items():
                archive.writestr(name, json.dumps(json.loads(data) | header) if name == "header.json" else data)
        return path.read_bytes()

    flipped = (
        whole[: len(whole) // 2]
        + bytes(byte ^ 1 for byte in whole[len(whole) // 2 :][:200])
        + whole[len(whole) // 2 + 200 :]
    )
    cases = {
        "cut short": whole[:-30],
        "damaged": flipped,
        "newer": rewritten(format=2),
        "another model": rewritten(owner="x"),
    }
    for complaint, data in cases.items():
        path.write_bytes(data)
        with pytest.raises(foretree.ForetreeError, match=complaint):
            foretree.load(bundle, drafter_state=path)
    path.write_text("my notes")
    for destination in path, tmp_path, tmp_path / "absent" / "state":
        with pytest.raises(foretree.ForetreeError, match=r"choose another file|cannot write"):
            model.save_drafter_state(destination)
    assert path.read_text() == "my notes"


def test_export_stores_what_the_tables_learn_from_the_models_own_text(checkpoint, bundle, tmp_path):
    """A random model's habits do not carry over to other prompts, so this repeats one that export gave it."""
    accepted, options = [], {"temperature": 0.7, "seed": 0, "max_tokens": 60, "drafter": "ngram", "tree": (3, 1)}
    for folder in bundle, export(checkpoint, tmp_path / "warm", warm=200, progress=False):
        with foretree.load(folder) as model:
            accepted.append(
                model.generate([{"role": "user", "content": next(everyday_prompts())}], **options).stats.accepted
            )
    assert accepted[1] > accepted[0] + 10


@pytest.mark.parametrize("backend_name", ["cpu", "onnx"])
@pytest.mark.slow
def test_a_draft_with_another_tokenizer(checkpoint, tmp_path, backend_name):
    tokenizer = tiny_tokenizer("quite different words make quite different merges")
    draft = save(tiny_model(2, vocab_size=295), tmp_path / "draft", tokenizer)
    settings = {"backend": "onnx", "precision": "fp32", "quant": "none"} if backend_name == "onnx" else {}
    with foretree.load(export(checkpoint, tmp_path / "bundle", draft=draft, progress=False, **settings)) as model:
        mapping, text = internals_of(model).registry.neural.vocabulary, "the different words è 日本語"
        assert tokenizer.decode(mapping.to_draft(model.tokenize(text))) == text
        for prompt in PROMPT, PROMPT * 3, PROMPT * 15:
            options = LONG | {"temperature": 30}  # the shared noise decides, so a right mapping shows
            drafted = model.generate(prompt, drafter="model", tree=(2, 1, 1), **options)
            assert drafted.tokens == model.generate(prompt, drafter="off", **options).tokens
            assert drafted.stats.accepted > 30 or prompt == PROMPT * 15  # which is too long in the draft's tokens
        assert model.generate(PROMPT, verify="block", **options).stats.accepted > 30
