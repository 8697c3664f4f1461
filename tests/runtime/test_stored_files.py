"""Edited manifests, and saves that are killed."""

import json
import multiprocessing
import os
import signal

import pytest

import foretree
from foretree.runtime.bundle.files import replacing
from support import PROMPT, edit_json


def edit_manifest(bundle, edit):
    document = json.loads((bundle / "manifest.json").read_text())
    edit(document)
    (bundle / "manifest.json").write_text(json.dumps(document))


@pytest.mark.parametrize(
    "edit",
    [
        lambda document: document["text"].update(end_tokens=[7]),
        lambda document: document["target"].update(window=3),
        lambda document: document.pop("checksum"),
    ],
)
def test_an_edited_manifest_fails_verification_and_is_logged_at_load(run, own_bundle, caplog, edit):
    edit_manifest(own_bundle, edit)
    status, _, err = run("inspect", own_bundle, "--verify")
    assert status == 1 and "manifest.json has changed" in err
    foretree.load(own_bundle).close()
    assert "manifest.json has changed" in caplog.text


def test_a_manifest_that_is_only_laid_out_anew_verifies(run, own_bundle):
    path = own_bundle / "manifest.json"
    path.write_bytes(
        json.dumps(json.loads(path.read_text()), indent=2, sort_keys=True).replace("\n", "\r\n").encode("utf-8-sig")
    )
    assert run("inspect", own_bundle, "--verify")[0] == 0


def test_moved_weights_are_found_without_a_checksum(run, own_bundle):
    def as_released(document):
        del document["checksum"]
        document["written_by"] = "foretree 0.1.0"

    def swap(document):
        tensors = document["lowerings"]["cpu"]["graphs"]["target"]["weights"]["tensors"]
        first, second = (tensors[f"model.layers.{layer}.mlp.down_proj.weight.values"] for layer in (0, 1))
        first["offset"], second["offset"] = second["offset"], first["offset"]

    edit_manifest(own_bundle, as_released)
    status, out, _ = run("inspect", own_bundle, "--verify")
    assert status == 0 and "no checksum" in out
    edit_manifest(own_bundle, swap)
    with pytest.raises(foretree.ForetreeError, match=r"disagree about where model\.layers\.0"):
        foretree.load(own_bundle)


def test_a_feature_that_this_release_lacks_is_refused_by_name(own_bundle):
    edit_json(own_bundle / "manifest.json", format=2, requires=["holograms"], target="reshaped")
    with pytest.raises(foretree.ForetreeError, match=r"requires .*holograms.*upgrade"):
        foretree.load(own_bundle)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_the_next_save_removes_what_a_killed_one_left_and_nothing_else(model, tmp_path):
    def die():
        with replacing(tmp_path / "other") as partial:
            partial.write_text("half")
            os.kill(os.getpid(), signal.SIGKILL)

    (process := multiprocessing.get_context("fork").Process(target=die)).start()
    process.join()
    assert len(list(tmp_path.iterdir())) == 1
    (tmp_path / "mine.partial").touch()
    with replacing(tmp_path / "busy") as partial:
        model.save_prefix(PROMPT, tmp_path / "prefix")
        partial.write_text("whole")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["busy", "mine.partial", "prefix"]
    assert (tmp_path / "prefix").stat().st_mode & 0o077 == 0
