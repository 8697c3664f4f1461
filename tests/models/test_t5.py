"""T5 against transformers, and with it all that any encoder and cross-attention cache must do in the loop."""

import numpy as np
import pytest
import torch
import transformers

import foretree
from encoders import save_t5, tiny_t5
from foretree.export import export
from foretree.runtime.model import internals_of
from support import (
    RandomTrees,
    interrupted_at,
    on_every_backend,
    outcome,
    random_tokens,
    together,
)

START, LONG = 2, {"max_tokens": 70, "ignore_eos": True}


def expected_logprobs(reference, source, output):
    logits = reference(torch.tensor([source]), decoder_input_ids=torch.tensor([[START, *output[:-1]]])).logits[0]
    return logits.log_softmax(1)


def errors_of(model, reference, source, **options):
    result = model.generate(source, temperature=1.5, seed=1, logprobs=3, **LONG | options)
    expected = expected_logprobs(reference, source, result.tokens)
    pairs = zip(result.logprobs, expected, strict=True)
    return np.array([abs(value - float(row[token])) for entry, row in pairs for token, value in entry.items()])


def watch_encoder(model, role="target"):
    encoder, runs = internals_of(model).runners[role].encoder, []
    encoder._run = lambda given, run=encoder._run: (runs.append(given.digest), run(given))[1]
    return runs


@pytest.fixture
def model(t5_bundle, backend):
    with foretree.load(t5_bundle, backend=backend, threads=2) as loaded:
        yield loaded


@on_every_backend
@pytest.mark.parametrize("length", [1, 31, 33, 200])
def test_it_scores_and_writes_as_transformers_does(model, t5, length):
    source = random_tokens(length, length)
    assert errors_of(model, t5, source, tree=(2, 2, 1)).max() < 3e-4
    expected = t5.generate(torch.tensor([source]), max_new_tokens=40, use_cache=False)[0, 1:].tolist()
    assert model.generate(source, max_tokens=40).tokens == expected


@pytest.mark.slow
@pytest.mark.parametrize(("quant", "effort", "bound"), [(None, "default", 0.05), ("int4", "best", 0.5)])
def test_the_first_t5_quantized(tmp_path, quant, effort, bound):
    """It has a ReLU and a tied output, and its default is int8."""
    folder = save_t5(reference := tiny_t5(), tmp_path / "checkpoint")
    backends = ["cpu"] if quant else ["cpu", "onnx"]
    bundle = export(
        folder, tmp_path / "bundle", quant=quant, effort=effort, backend=backends, context=200, progress=False
    )
    for backend in backends:
        with foretree.load(bundle, backend=backend) as model:
            assert model.info.quant == (quant or "int8")
            assert errors_of(model, reference, random_tokens(150)).mean() < bound


@pytest.mark.parametrize("temperature", [0, 0.9])
def test_drafting_never_changes_the_text(model, temperature):
    source, options = random_tokens(50), LONG | {"temperature": temperature, "seed": 3, "logprobs": 2}
    plain = model.generate(source, drafter="off", **options)
    for drafter in ["auto", "source", "model", "trimmed", "lookahead", RandomTrees(plain.tokens)]:
        assert outcome(model.generate(source, drafter=drafter, tree=(2, 2, 1), **options)) == outcome(plain)
    assert model.generate(source, drafter="model", tree=(2, 1, 1), **options).stats.rounds < 45


def test_the_source_drafter_follows_a_text_past_an_edit(model):
    source = list(range(10, 70))
    wanted = [*source[:20], 99, *source[24:]]
    internals = internals_of(model)
    request = internals.requests.build(source, {"drafter": "source", "tree": (1,) * 8, "max_tokens": len(wanted)})
    sequence = request.sequence
    sequence.sampler.adjusts_logits = True
    sequence.sampler.choose = lambda *_: wanted[len(sequence.tokens) - 1]
    chunks = list(internals.scheduler.run(request))
    assert [token for chunk in chunks for token in chunk.tokens] == wanted
    assert len(chunks) <= 11


@on_every_backend
def test_sequences_of_a_batch_each_attend_to_their_own_source(t5_bundle, model, backend):
    calls = [(random_tokens(20 + 30 * at, at), LONG | {"logprobs": 1, "tree": (2, 1)}) for at in range(5)]
    with foretree.load(t5_bundle, backend=backend, max_sequences=3) as batched:
        assert list(map(outcome, together(batched, *calls))) == [outcome(model.generate(p, **own)) for p, own in calls]


def test_streams_that_take_turns_in_one_cache_keep_their_sources(model):
    sources, options = [random_tokens(40, seed) for seed in (1, 2)], LONG | {"drafter": "model", "tree": (1, 1)}
    runs, streams, written = watch_encoder(model), [model.stream(own, **options) for own in sources], [[], []]
    while any(len(own) < LONG["max_tokens"] for own in written):
        for own, stream in zip(written, streams, strict=True):
            own += chunk.tokens if (chunk := next(stream, None)) else []
    assert written[0] != written[1]
    assert written == [model.generate(source, drafter="off", **LONG).tokens for source in sources]
    assert len(runs) == 2
    model.reset()
    model.generate(sources[0], max_tokens=1)
    assert len(runs) == 3


def test_an_interrupt_at_any_line_leaves_no_stale_cross_cache(model):
    first, second, options = (
        random_tokens(9, 1),
        random_tokens(12, 2),
        {"max_tokens": 2, "logprobs": 1, "drafter": "off"},
    )
    expected, line = [outcome(model.generate(source, **options)) for source in (first, second)], 0
    while True:
        model.reset()
        model.generate(first, **options)
        if not interrupted_at(line := line + 3, lambda: model.generate(second, **options)):
            break
        assert outcome(model.generate([first, second][line % 2], **options)) == expected[line % 2]
    assert line > 100


def test_what_it_cannot_do_is_refused_by_name(model, tmp_path):
    for call, complaint in [
        (lambda: model.generate(random_tokens(300)), "300 tokens"),
        (lambda: model.generate("a", prompt_logprobs=1), "no prompt_logprobs"),
        (lambda: model.score([1, 2]), "goes to an encoder"),
        (lambda: model.pin_prefix("a"), "goes to an encoder"),
        (lambda: model.save_prefix("a", tmp_path / "prefix"), "goes to an encoder"),
        (lambda: model.transcribe(np.zeros(16000, np.float32)), "not sound"),
    ]:
        with pytest.raises(foretree.ForetreeError, match=complaint):
            call()


def test_a_draft_must_have_the_same_kind_of_encoder(t5_checkpoint, checkpoint, tmp_path):
    for target, draft, complaint in [
        (t5_checkpoint, checkpoint, "no encoder of text"),
        (checkpoint, t5_checkpoint, "the target has no such encoder"),
        (t5_checkpoint, "self:skip", "too few layers|cannot draft for itself"),
    ]:
        with pytest.raises(foretree.ForetreeError, match=complaint):
            export(target, tmp_path / "bundle", draft=draft, progress=False)
    assert not list(tmp_path.iterdir())


def test_the_commands_take_it(t5_bundle, run, tmp_path):
    status, out, _ = run("inspect", t5_bundle)
    assert status == 0 and "encoder:" in out and "format 2" in out
    (tmp_path / "prompts.txt").write_text("the cat sat\nthe hat\n")
    status, out, err = run("bench", t5_bundle, "--prompts", tmp_path / "prompts.txt", "--max-tokens", 8)
    assert status == 0, err


@pytest.mark.download
def test_the_real_t5_small_writes_the_text_of_transformers(tmp_path):
    name = "google-t5/t5-small"
    tokenizer, reference = (
        kind.from_pretrained(name) for kind in (transformers.AutoTokenizer, transformers.AutoModelForSeq2SeqLM)
    )
    news = "The council met on Tuesday to discuss a new bridge. Residents say that the old one isn't safe. " * 3
    with foretree.load(export(name, tmp_path, quant="none", context=256, warm=0, progress=False)) as model:
        for prompt in [
            "translate English to German: We would like to buy the house before winter.",
            f"summarize: {news}",
        ]:
            ids = reference.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=48)[0]
            for drafter in ["off", "auto"]:
                assert model.generate(prompt, max_tokens=48, drafter=drafter).text == tokenizer.decode(ids, True)
