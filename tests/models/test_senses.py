"""Whisper and SmolVLM, quantized and on stock operators. tests/speech and tests/pictures have them unquantized."""

import numpy as np
import pytest
import torch

import foretree
import vlms
import whispers
from foretree.export import export
from foretree.runtime.execution.encoder import Encoder
from support import on_every_backend
from whispers import IDS, babble, features_of

pytestmark = pytest.mark.slow


@on_every_backend
def test_whisper_at_int8_stays_near_transformers(sensing, backend):
    reference, errors = whispers.tiny_whisper(), []
    lead = [IDS[name] for name in ("startoftranscript", "de", "transcribe")]
    with foretree.load(sensing("whisper"), backend=backend) as model:
        for samples in (babble(2, seed) for seed in range(6)):
            segment = model.transcribe(samples, language="de", logprobs=True).segments[0]
            ids = torch.tensor([lead + segment.tokens])
            logprobs = reference(features_of(samples), decoder_input_ids=ids).logits[0, 2:-1].log_softmax(-1)
            errors.append(abs(segment.avg_logprob - logprobs.gather(1, ids[0, 3:, None]).mean().item()))
    assert np.mean(errors) < 0.1


@on_every_backend
def test_smolvlm_at_int8_stays_near_transformers(sensing, backend):
    messages = [vlms.user("This", vlms.noise(20, 60), "or", vlms.noise(seed=1))]
    with foretree.load(sensing("smolvlm"), backend=backend) as model:
        first = model.generate(messages, max_tokens=1, logprobs=10).logprobs[0]
    expected = vlms.tiny_models()[0](**vlms.inputs_of(vlms.processor(), messages, "pt")).logits[0, -1].log_softmax(0)
    assert np.mean([abs(value - expected[token].item()) for token, value in first.items()]) < 0.1


def test_a_distilled_whisper_reads_its_targets_encoder(tmp_path, monkeypatch):
    draft = whispers.blurred_whisper(target := whispers.tiny_whisper())
    draft.model.encoder.load_state_dict(target.model.encoder.state_dict())
    target, draft = (whispers.save_whisper(own, tmp_path / name) for own, name in [(target, "a"), (draft, "b")])
    bundle = export(target, tmp_path / "bundle", draft=draft, progress=False)
    runs, run, samples = [], Encoder._run, babble(5)
    monkeypatch.setattr(Encoder, "_run", lambda self, given: runs.append(given.digest) or run(self, given))
    with foretree.load(bundle) as model:
        drafted = model.transcribe(samples, drafter="model", tree=(2, 1, 1))
        assert drafted.segments == model.transcribe(samples, drafter="off").segments
    assert len(runs) == len(set(runs)) and drafted.stats.accepted > drafted.stats.rounds / 2
    assert not list(bundle.glob("*/draft_encoder*"))
