"""Short trainings of tiny heads. Their clock counts steps, so that the outcome does not depend on the machine."""

import itertools
import json
import random
import re
import types

import pytest
import torch

import foretree
import heads
from foretree.export import export
from foretree.train import train
from foretree.train.corpus import read_corpus
from foretree.train.fitting import Fitting
from foretree.train.openings import Openings
from foretree.train.recording import Document, read_shard, write_shard
from foretree.train.workspace import open_workspace
from support import save

PROMPTS = [f"{first} {second}" for first in ("the", "cat", "sat", "on", "that") for second in "abcdefghijklmnop"]


@pytest.fixture(autouse=True)
def ticking_clock(monkeypatch):
    """Each look at it takes a second."""
    monkeypatch.setattr("foretree.train.workspace.time", types.SimpleNamespace(monotonic=itertools.count().__next__))


@pytest.fixture(scope="module")
def predictable(tmp_path_factory):
    """Its layers add little, so its next token follows mostly from the last."""
    target = heads.deep_model()
    target.get_input_embeddings().weight.mul_(50)
    target.get_output_embeddings().weight.mul_(4)
    return save(target, tmp_path_factory.mktemp("predictable"))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", ["eagle3", "dspark", "medusa", "mlp"])
@pytest.mark.slow
def test_the_runtime_accepts_what_the_trainer_measured(predictable, tmp_path, monkeypatch, kind, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("torch finds no GPU")
    answers = itertools.cycle([False, True])  # steps take turns in fp32 and bf16, whatever this CPU has
    monkeypatch.setattr("foretree.train.fitting._has_bf16", lambda _: next(answers))
    settings = {"minutes": 8, "prompts": PROMPTS, "quant": "none", "device": device, "progress": False}
    done = train(predictable, tmp_path / "head", kind=kind, **settings)
    assert done.tokens_per_round > 1.3
    assert sorted(path.name for path in tmp_path.iterdir()) == ["head"]
    bundle = export(predictable, tmp_path / "bundle", draft=done.head, quant="none", progress=False)
    tokens = rounds = 0
    with foretree.load(bundle) as model:
        for case in json.loads((done.head / "training.json").read_text())["held_out"]:
            result = model.generate(case["prompt"], max_tokens=len(case["answer"]), drafter=kind, tree=(1, 1, 1))
            assert result.tokens == case["answer"]
            tokens, rounds = tokens + len(result.tokens) - 1, rounds + result.stats.rounds - 1
    assert tokens / rounds == pytest.approx(done.tokens_per_round, rel=0.02)

    other = save(heads.deep_model(seed=1), tmp_path / "other")
    with pytest.raises(foretree.ForetreeError, match="trained on other weights"):
        export(other, tmp_path / "bundle", draft=done.head)


@pytest.mark.slow
def test_an_interrupted_training_goes_on_where_it_was(predictable, tmp_path, monkeypatch, run):
    step, steps, head, work = Fitting._step, [], tmp_path / "head", tmp_path / "head.training"

    def interrupted(self, *arguments):
        steps.append(self.steps)
        if len(steps) == 12:
            raise KeyboardInterrupt
        return step(self, *arguments)

    monkeypatch.setattr(Fitting, "_step", interrupted)
    monkeypatch.setattr("foretree.train.fitting.CHECKPOINT_SECONDS", 10)
    (prompts := tmp_path / "prompts.txt").write_text("\ufeff" + "\r\n\r\n".join(PROMPTS))
    command = "train", predictable, "-o", head, "--kind", "mlp", "--minutes", 3, "--prompts", prompts, "--keep"
    assert run(*command)[0] == 130
    assert not head.exists()
    shards = {path: path.read_bytes() for path in work.glob("text-*")}
    assert "another kind" in run(*command, "--kind", "medusa")[2]

    status, out, err = run(*command)
    assert (status, "tokens a round" in out, "learning" in err) == (0, True, True)
    assert steps[12] >= 8
    assert {path: path.read_bytes() for path in work.glob("text-*")} == shards

    def prompts_in(*paths):
        return {tuple(each.tokens[: each.start].tolist()) for path in paths for each in read_shard(path)}

    held_out = prompts_in(work / "held-out.safetensors")
    assert len(held_out) == 8
    assert not held_out & prompts_in(*shards)
    for damaged in work / "student.pt", next(iter(shards)):
        damaged.write_bytes(b"cut")
        assert f"{damaged.name} is damaged" in run(*command)[2]


@pytest.mark.slow
def test_built_in_prompts_on_stock_operators(checkpoint, tmp_path):
    done = train(checkpoint, tmp_path / "head", minutes=0.5, backend="onnx", progress=False)
    assert done.tokens > 100
    assert json.loads((done.head / "config.json").read_text())[heads.TAPS] == [0, 1, 1]


def test_openings_are_filled_with_whole_words_of_the_vocabulary():
    openings = Openings([" harbour", " Lisbon", "ingly", " x1234", " {word}", "<|im_end|>"])
    drawn = [openings.draw(random.Random(seed)) for seed in range(400)]
    text = " ".join(opening.text + opening.ending for opening in drawn)
    assert ("harbour" in text, "Lisbon" in text, re.search("ingly|x1234|[{}|]", text)) == (True, True, None)
    assert len(set(drawn)) > 150


def test_text_that_repeats_a_held_out_prompt_is_not_learned_from(tmp_path):
    def document(*tokens, start):
        return Document(torch.tensor(tokens), torch.zeros(len(tokens) - 1, 4), start)

    write_shard(tmp_path / "held-out.safetensors", [document(1, 2, 3, 4, start=3)])
    written = [document(1, 2, 3, 9, start=1), document(1, 2, 4, 3, start=1), document(1, 2, start=1)]
    write_shard(tmp_path / "text-000000.safetensors", written)
    corpus = read_corpus(types.SimpleNamespace(folder=tmp_path))
    assert [each.tokens.tolist() for each in corpus.training] == [[1, 2, 4, 3], [1, 2]]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kind": "eagle"}, "kind must be one of"),
        ({"minutes": 0}, "minutes must be"),
        ({"minutes": float("nan")}, "minutes must be"),
        ({"prompts": "text"}, "prompts must be a list"),
        ({"prompts": ["one", "one"]}, "two different prompts"),
        ({"prompts": ["one", [{"role": "user"}, 3]]}, "prompt 2"),
        ({"device": "tpu"}, "device must be"),
        ({"backend": "gpu"}, "backend must be"),
    ],
)
def test_bad_arguments_leave_nothing(checkpoint, tmp_path, settings, message):
    with pytest.raises(foretree.ForetreeError, match=message):
        train(checkpoint, tmp_path / "head", **settings)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("name", ["head", "head.training"])
def test_no_other_folder_is_touched(checkpoint, tmp_path, name):
    (tmp_path / name).mkdir()
    (mine := tmp_path / name / "config.json").write_text("mine")
    with pytest.raises(foretree.ForetreeError, match="exists and is not"):
        train(checkpoint, tmp_path / "head")
    assert list(tmp_path.glob("*/*")) == [mine]


def test_one_folder_holds_one_training_at_a_time(tmp_path):
    with open_workspace(tmp_path, {}), pytest.raises(foretree.ForetreeError, match="another training is running"):
        open_workspace(tmp_path, {}).__enter__()
    with open_workspace(tmp_path, {}) as work:
        assert work.folder == tmp_path
