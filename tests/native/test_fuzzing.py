"""libFuzzer on each parser: a seeded few seconds, or FORETREE_FUZZ_SECONDS with a new seed."""

import json
import os
import shutil
import subprocess

import numpy as np
import pytest

from native.client import under
from support import PROMPT, random_tokens

pytestmark = pytest.mark.slow
SECONDS = os.environ.get("FORETREE_FUZZ_SECONDS")


@under("address")
@pytest.mark.parametrize(
    ("parser", "kind", "name"),
    [
        ("manifest", "special", "bridged"),
        ("graph", "pair", "int4"),
        ("description", "pair", "int4"),
        ("tables", "special", "sentencepiece"),
        ("text", "special", "sentencepiece"),
        ("archive", "special", "sentencepiece"),
        ("prefix", "family", "lfm2"),
    ],
)
def test_a_parser(build, native, named, tmp_path, parser, kind, name):
    native.load(bundle := shutil.copytree(named(kind, name), tmp_path / "bundle"))
    native.call("save_prefix", prompt=random_tokens(3), path=bundle / "prefix.npz")
    graph = json.loads((bundle / "manifest.json").read_text())["lowerings"]["cpu"]["graphs"]["target"]["file"]
    files = {"manifest": "manifest.json", "graph": graph, "archive": "prefix.npz"}
    seed = (bundle / files[parser]).read_bytes() if parser in files else f"{PROMPT} è 日本語<|end|> \n".encode()
    (corpus := tmp_path / "corpus").mkdir()
    (corpus / "seed").write_bytes(
        np.load(bundle / "text.npz")["description"].tobytes() if parser == "description" else seed
    )
    runs = 20 if parser in ("manifest", "prefix") else 150  # and not seconds, so that a busy machine does the same
    limits = [f"-max_total_time={SECONDS}"] if SECONDS else [f"-runs={runs}", "-seed=1"]
    environment = os.environ | {"FORETREE_FUZZ": parser, "FORETREE_FUZZ_BUNDLE": str(bundle)}
    command = [build / "fuzz", corpus, *limits, "-timeout=120", "-rss_limit_mb=4096", "-print_final_stats=1"]
    done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, errors="replace", check=False)
    assert done.returncode == 0, done.stderr[-6000:]
    assert len(list(corpus.iterdir())) > 1  # it reached code that the seed does not
    print(parser, *done.stderr.splitlines()[-7:], sep="\n")
