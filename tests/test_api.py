"""The public names."""

import dataclasses
import inspect
import re
from importlib import metadata
from pathlib import Path

import pytest

import foretree
from foretree import kernels
from foretree.runtime.request.options import Options
from support import CONTEXT, PROMPT, VOCABULARY

DOCS = "".join(path.read_text("utf-8") for path in Path(__file__).parents[1].glob("docs/*.md"))


def test_the_version(run):
    assert run("--version")[1] == f"foretree {foretree.__version__}\n"
    assert foretree.__version__ == metadata.version("foretree")


def test_info(bundle, monkeypatch):
    monkeypatch.setenv("FORETREE_ISA", kernels.instruction_sets()[-1])
    with foretree.load(bundle, context=99, threads=1, max_sequences=2) as model:
        info = model.info
    assert (info.architecture, info.context, info.vocabulary, info.quant) == ("llama", 99, VOCABULARY, "int4")
    assert (info.backend, info.instruction_set, info.threads, info.max_sequences) == ("cpu", "scalar", 1, 2)
    assert info.name.startswith("checkpoint") and info.draft.startswith("draft") and info.revision is None


def test_detokenize(model):
    for text in PROMPT, "è 日本語<|end|>\n":
        assert model.detokenize(model.tokenize(text)) == text
    result = model.generate([{"role": "user", "content": PROMPT}], temperature=2, seed=0, logit_bias={0: 5})
    assert result.tokens[-1] == 0 and model.detokenize(result.tokens, skip_special_tokens=True) == result.text
    assert model.detokenize([]) == ""
    for bad in [VOCABULARY], [-1], "text", 5:
        with pytest.raises(foretree.ForetreeError, match="to detokenize"):
            model.detokenize(bad)


def test_a_long_prompt_is_a_context_length_error(model, tmp_path):
    calls = model.generate, model.score, model.pin_prefix, lambda ids: model.save_prefix(ids, tmp_path / "prefix")
    for call in calls:
        with pytest.raises(foretree.ContextLengthError):
            call([5] * (CONTEXT + 1))


def test_the_typed_options_are_those_that_are_taken():
    taken = {field.name for field in dataclasses.fields(Options)}
    taken |= {"drafter", "cancel", "progress", "suffix", "prediction"}
    taken |= {"tools", "tool_choice", "chat_template_kwargs", "continue_final_message"}
    assert set(foretree.GenerateOptions.__annotations__) == taken


def test_every_public_name_is_in_the_manual():
    names = [*foretree.__all__, *foretree.GenerateOptions.__annotations__]
    names += [
        name for name, _ in inspect.getmembers(foretree.Model) + inspect.getmembers(foretree.Drafter) if name[0] != "_"
    ]
    names += [field.name for kind in (foretree.ModelInfo, foretree.Stats) for field in dataclasses.fields(kind)]
    assert [name for name in names if not re.search(rf"`(\w+\.)?{name}\b", DOCS)] == []
