"""Writes 02fe071.tar.xz from tiny random weights. Run it with that release installed, and its tests/ importable."""

import json
import tarfile
import tempfile
from pathlib import Path

import program_02fe071 as program

import foretree
import heads
import support
from foretree.export import export
from foretree.train import train

SMALL = {"hidden_size": 32, "intermediate_size": 32}

with tempfile.TemporaryDirectory() as scratch:
    work, stored = Path(scratch), Path(scratch, "stored")
    model = support.tiny_model(**SMALL)
    target = support.save(model.bfloat16(), stored / "checkpoint")
    draft = support.save(support.blurred(model.float(), **SMALL), work / "draft")
    foreign = support.save(support.tiny_model(2, **SMALL), work / "foreign", support.tiny_tokenizer("other words"))
    deep = support.save(support.tiny_model(num_hidden_layers=4), work / "deep")
    export(target, stored / "pair", draft=draft, backend="cpu,onnx", precision="fp32", warm=100)
    export(target, stored / "foreign", draft=foreign)
    export(deep, stored / "eagle3", draft=heads.save_head("eagle3", work / "head", **{heads.TAPS: [1, 2, 3]}))
    export(deep, stored / "skip", draft="self:skip=2")
    for name, backend in ("pair", "cpu"), ("pair", "onnx"), ("foreign", "cpu"), ("eagle3", "cpu"):
        with foretree.load(stored / name, backend=backend) as loaded:
            loaded.save_prefix(program.PROMPT, stored / f"{name}-{backend}.prefix")
    with foretree.load(stored / "pair") as loaded:
        loaded.generate(program.PROMPT, **program.LENGTH)
        loaded.save_drafter_state(stored / "state")
    train(target, stored / "head", minutes=0.01, keep=True, **program.TRAINING)
    (stored / "seen.json").write_text(json.dumps({part.__name__: part(stored) for part in program.PARTS}))
    with tarfile.open(Path(__file__).with_name("02fe071.tar.xz"), "w:xz") as archive:
        archive.add(stored, ".")
