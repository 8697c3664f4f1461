"""What release 02fe071 stored still opens, and a program written against it still sees the same."""

import json
import shutil

import pytest

import foretree
from foretree.export import export
from foretree.train import train
from release import program_02fe071 as program


@pytest.mark.parametrize("part", program.PARTS, ids=lambda part: part.__name__)
def test_the_program_sees_the_same(stored, part, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    assert json.loads(json.dumps(part(stored))) == json.loads((stored / "seen.json").read_text())[part.__name__]


@pytest.mark.parametrize("name", ["pair", "foreign", "eagle3"])
def test_a_prefix_is_still_written_byte_for_byte(stored, tmp_path, name):
    with foretree.load(stored / name) as model:
        model.save_prefix(program.PROMPT, tmp_path / "prefix")
    assert (tmp_path / "prefix").read_bytes() == (stored / f"{name}-cpu.prefix").read_bytes()


@pytest.mark.slow
def test_a_training_resumes_from_its_folder(stored, tmp_path):
    work = shutil.copytree(stored / "head.training", tmp_path / "head.training")
    before = json.loads((stored / "head" / "training.json").read_text())
    minutes = (json.loads((work / "progress.json").read_text())["seconds"] + 10) / 60
    done = train(stored / "checkpoint", tmp_path / "head", minutes=minutes, **program.TRAINING)
    after = json.loads((done.head / "training.json").read_text())
    assert (after["held_out"], after["tokens"]) == (before["held_out"], before["tokens"])
    assert after["steps"] > before["steps"]


@pytest.mark.slow
def test_a_trained_head_still_exports(stored, tmp_path):
    bundle = export(stored / "checkpoint", tmp_path / "bundle", draft=stored / "head", progress=False)
    with foretree.load(bundle) as model:
        assert model.generate(program.PROMPT, drafter="eagle3", tree=(1,), **program.LENGTH).stats.drafted
