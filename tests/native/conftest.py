import functools
import os
import shutil
from pathlib import Path

import pytest

import support
from foretree.export import export
from native import builds, client

TOOLS = {"address": ["clang++"], "thread": ["clang++"], "other": [builds.EMULATOR[0], f"{builds.OTHER}-linux-gnu-g++"]}


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    """With $FORETREE_BUILDS, the builds are kept there, and a missing tool fails instead of skipping."""
    named = os.environ.get("FORETREE_BUILDS")
    folder = Path(named) if named else tmp_path_factory.mktemp("native")

    @functools.cache
    def build(name):
        if not named and (missing := [tool for tool in ["cmake", *TOOLS.get(name, [])] if not shutil.which(tool)]):
            pytest.skip(f"it needs {missing}")
        return builds.built(name, folder)

    return build


@pytest.fixture
def build(request, built):
    """The release, unless the test is marked with client.under."""
    return built(getattr(request, "param", "release"))


@pytest.fixture
def native(build):
    with client.started(build) as own:
        yield own


@pytest.fixture(scope="session")
def special(tmp_path_factory, checkpoint, deep_checkpoint, draft_checkpoint):
    """Bundles that no other test has made."""

    @functools.cache
    def exported(name):
        folder, model, settings = tmp_path_factory.mktemp(name), checkpoint, {}
        if name == "int8-cache":
            settings = {"kv_cache": "int8", "draft": draft_checkpoint}
        elif name == "lossy":
            model, settings = deep_checkpoint, {"lossy": "uniform=0.25"}
        elif name == "bridged":
            tokenizer = support.tiny_tokenizer("quite different words make quite different merges")
            settings = {"draft": support.save(support.tiny_model(2, vocab_size=295), folder / "draft", tokenizer)}
        elif name == "hybrid-pair":
            changes = {"family": "qwen3_5_text", **support.FAMILIES["qwen3_5_text"]}
            model = support.save(support.tiny_model(**changes), folder / "target")
            settings = {"draft": model}
        else:
            assert name == "sentencepiece"
            model = support.save(support.tiny_model(), folder / "target", support.sentencepiece_like())
        return export(model, folder / "bundle", effort="fast", progress=False, **settings)

    return exported


@pytest.fixture
def named(bundles, families, headed, shipping, special):
    """Any tiny bundle, by its kind and its name."""
    return lambda kind, name: {
        "pair": bundles,
        "family": lambda name: families(name, "int8")[1],
        "head": lambda name: headed(name, "none"),
        "shipped": lambda name: shipping(name, "none"),
        "special": special,
    }[kind](name)
