"""Damage and misuse give an error, under the sanitizers."""

import json
import os
import shutil
import zipfile

import pytest

import support
from foretree.runtime.bundle.manifest import File
from native.builds import run
from native.client import Refused, under
from support import PROMPT, random_tokens

pytestmark = pytest.mark.slow
SHORT = {"max_tokens": 2, "temperature": 0}


@under("release", "address", "thread")
def test_null_and_wild_arguments_and_threads(build, bundle, tmp_path):
    assert run(build / "misuse", bundle, tmp_path) == "survived\n"
    assert not list(tmp_path.iterdir())


@under("address")
def test_each_file_missing_cut_or_changed(native, own_bundle):
    manifest = json.loads((own_bundle / "manifest.json").read_text())
    graphs = [manifest["lowerings"]["cpu"]["graphs"][name] for name in ("target", "target_commit", "draft")]
    for name in "manifest.json", "text.npz", graphs[0]["weights"]["file"], *(graph["file"] for graph in graphs):
        sound = (path := own_bundle / name).read_bytes()
        for damaged in None, b"", sound[: len(sound) // 2], bytes([sound[0] ^ 1]) + sound[1:], "a pipe":
            path.unlink(missing_ok=True)
            if damaged is not None:
                os.mkfifo(path) if damaged == "a pipe" else path.write_bytes(damaged)
            with pytest.raises(Refused, match=r"BAD_FILE: .*bundle"):
                native.load(own_bundle)
        path.unlink()
        path.write_bytes(sound)
    native.load(own_bundle)
    assert native.generate(PROMPT, **SHORT).tokens


@under("address")
def test_a_manifest_as_editors_save_it_and_ones_that_are_refused(native, own_bundle, t5_bundle, bundles):
    sound = json.loads((path := own_bundle / "manifest.json").read_text())
    path.write_bytes(("\ufeff\n" + json.dumps(sound, indent=2) + "\n\n").replace("\n", "\r\n").encode())
    assert native.load(own_bundle).notes is None
    target = sound["target"]
    for changes, cause in [
        ({"format": 3}, "UNSUPPORTED.* newer format"),
        ({"requires": ["telepathy"]}, "UNSUPPORTED.* telepathy"),
        ({"files": sound["files"] | {"../x": {"size": 0}}}, "leaves the bundle"),
        ({"target": target | {"vocabulary": 301}}, "vocabulary"),
        ({"target": target | {"context": -1}}, "not a whole number"),
        ({"widths": [1, 4096]}, "not a whole number"),
        ({"lowerings": json.loads("[" * 99 + "]" * 99)}, "nested too deeply"),
    ]:
        path.write_text(json.dumps(sound | changes))
        with pytest.raises(Refused, match=cause):
            native.load(own_bundle)
    for bundle, cause in (t5_bundle, "has an encoder"), (bundles("none", "onnx", "fp32"), "no graphs for cpu"):
        with pytest.raises(Refused, match=f"UNSUPPORTED.* {cause}"):
            native.load(bundle)


@under("address")
def test_weights_that_give_nan(native, bundles, tmp_path):
    bundle = shutil.copytree(bundles("none"), tmp_path / "bundle")
    manifest = json.loads((bundle / "manifest.json").read_text())
    path = bundle / (name := manifest["lowerings"]["cpu"]["graphs"]["target"]["weights"]["file"])
    path.write_bytes(b"\xff" * path.stat().st_size)
    support.edit_json(bundle / "manifest.json", files=manifest["files"] | {name: File.of(path).model_dump()})
    native.load(bundle)
    for call, options in ("generate", SHORT), ("generate", {"mask": 2}), ("save_prefix", {"path": tmp_path / "prefix"}):
        with pytest.raises(Refused, match=r"BAD_FILE.* NaN"):
            native.call(call, prompt="a", **options)
    assert list(tmp_path.iterdir()) == [bundle]


@under("address")
def test_bad_requests_leave_the_model_usable(native, bundle):
    native.load(bundle, context=40)
    expected = native.generate("the cat", **SHORT).tokens
    for prompt, options, cause in [
        (random_tokens(41), {}, "TOO_LONG.* 41 tokens.* 40"),
        ("x" * 100_000, {}, "TOO_LONG.* 40"),
        ([{"role": "user", "content": "x y" * 1000}], {}, "TOO_LONG.* 40"),
        ("the cat", {"mask": 1}, "forbid every token"),
    ]:
        with pytest.raises(Refused, match=cause):
            native.generate(prompt, **options)
        assert native.generate("the cat", **SHORT).tokens == expected


@under("address")
def test_bad_prefixes(native, bundles, tmp_path):
    native.load(bundles("int8"))
    native.call("save_prefix", prompt=[5], path=tmp_path / "foreign")
    native.load(bundles("int4"))
    native.call("save_prefix", prompt=random_tokens(12), path=(sound := tmp_path / "sound"))
    data, expected = sound.read_bytes(), native.generate("the cat", **SHORT).tokens
    (tmp_path / "cut").write_bytes(data[:-30])
    (tmp_path / "changed").write_bytes(data[: len(data) // 2] + b"damage" + data[len(data) // 2 + 6 :])
    (tmp_path / "letter").write_text("mine")
    with zipfile.ZipFile(tmp_path / "newer", "w") as archive:
        archive.writestr("header.json", '{"kind": "prefix cache", "format": 2}')
    causes = {"foreign": "another model", "cut": "cut short", "changed": "damaged", "letter": "no prefix"}
    for name, cause in (causes | {"newer": "newer", "absent": "No such file", "": "not a file"}).items():
        with pytest.raises(Refused, match=cause):
            native.call("load_prefix", path=tmp_path / name)
    assert native.generate("the cat", **SHORT).tokens == expected
    for name, cause in ("letter", "exists and is no prefix"), ("absent/prefix", "cannot write"):
        with pytest.raises(Refused, match=cause):
            native.call("save_prefix", prompt=[5], path=tmp_path / name)
    assert (tmp_path / "letter").read_text() == "mine"
    assert not list(tmp_path.glob(".*"))
    native.load(bundles("int4"), context=11)
    with pytest.raises(Refused, match=r"TOO_LONG.* 12 tokens"):
        native.call("load_prefix", path=sound)
