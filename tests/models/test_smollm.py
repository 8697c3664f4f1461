"""A real model: SmolLM2-135M-Instruct."""

import math
import statistics

import numpy as np
import onnx
import pytest
import torch
import transformers

import foretree
from foretree.export import export
from foretree.runtime.engines.ort import onnxruntime
from support import MARGINS, assert_same_until_a_tie, logits_of, outcome

pytestmark = pytest.mark.download

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = [{"role": "user", "content": "In 1969, what was 12 * 12?  Explain briefly, s'il vous plaît 🙂"}]
TEXT = (
    "A lighthouse keeper's day began before dawn. He trimmed the wick, wound the clockwork that turned the lens, "
    "and wrote the weather in the log. Supplies came by boat once a month, when the sea allowed it, and in winter "
    "he could go for weeks without speaking to anyone. Most lighthouses are automatic now, and the cottages "
    "beside them have been turned into museums or rented to visitors who want a quiet holiday by the coast."
)


@pytest.fixture(scope="module")
def exact(tmp_path_factory):
    with foretree.load(export(NAME, tmp_path_factory.mktemp("exact"), quant="none", warm=0, progress=False)) as model:
        yield model


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    with foretree.load(export(NAME, tmp_path_factory.mktemp("int4"), draft=NAME, warm=3000, progress=False)) as model:
        yield model


def test_matches_transformers(exact):
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    reference = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).requires_grad_(False)
    prompt = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    assert exact.tokenize(CHAT) == prompt
    assert exact.tokenize(TEXT) == tokenizer(TEXT)["input_ids"]
    np.testing.assert_allclose(logits_of(exact, prompt), reference(torch.tensor([prompt])).logits[0], atol=2e-3)
    expected = reference.generate(torch.tensor([prompt]), max_new_tokens=40, do_sample=False)[0, len(prompt) :]
    result = exact.generate(CHAT, max_tokens=40)
    assert result.tokens == expected.tolist()
    assert result.text == tokenizer.decode(expected, skip_special_tokens=True)


def test_int4_keeps_the_model(exact, quantized):
    tokens = exact.tokenize(TEXT)
    assert math.exp(statistics.fmean(exact.score(tokens)) - statistics.fmean(quantized.score(tokens))) < 1.25


@pytest.mark.parametrize("temperature", [0, 0.8])
def test_drafting_keeps_the_text(quantized, temperature):
    options = {"max_tokens": 48, "temperature": temperature, "seed": 3, "logprobs": 2, "ignore_eos": True}
    plain = quantized.generate(CHAT, drafter="off", **options)
    assert outcome(quantized.generate(CHAT, **options)) == outcome(plain)
    drafted = quantized.generate(CHAT, drafter="model", tree=(1, 1, 1), **options)
    assert outcome(drafted) == outcome(plain)
    assert drafted.stats.accepted == drafted.stats.drafted > 30  # its own draft, with its own noise, is never wrong


def test_warm_tables_help_the_first_request(exact, quantized):
    accepted = []
    for model in exact, quantized:  # only the second was warmed
        model.reset()
        question = [{"role": "user", "content": "How do lighthouses work?"}]
        accepted.append(model.generate(question, max_tokens=48, drafter="ngram", tree=(3, 1)).stats.accepted)
    assert accepted[1] > accepted[0] + 2


def test_portable_fp16_agrees_with_transformers(tmp_path):
    reference = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).requires_grad_(False)
    with foretree.load(export(NAME, tmp_path, quant="none", backend="onnx", context=256, progress=False)) as model:
        tokens = model.tokenize(CHAT) + model.tokenize(TEXT)
        expected = reference(torch.tensor([tokens])).logits[0].log_softmax(1)
        ours = torch.from_numpy(logits_of(model, tokens)).log_softmax(1)
        assert ours.isfinite().all()
        assert (ours - expected)[expected > -8].abs().max() < MARGINS["fp16"] / 2
        assert_same_until_a_tie(model, tokens, MARGINS["fp16"], max_tokens=24, tree=(2, 1))


def test_portable_int4_keeps_the_model_and_fits_fp16(exact, smollm_portable):
    tokens = exact.tokenize(TEXT)
    with foretree.load(smollm_portable, backend="onnx") as model:
        assert math.exp(statistics.fmean(exact.score(tokens)) - statistics.fmean(model.score(tokens))) < 1.25
    # On a CPU, ONNX Runtime keeps some fp16 values in fp32, which would hide an overflow.
    assert largest_value(smollm_portable, exact.tokenize(CHAT)[:32]) < np.finfo(np.float16).max * 0.75


def largest_value(bundle, tokens):
    """The largest magnitude of any activation, with every one of them made an output."""
    path = bundle / "portable" / "target.32.onnx"
    graph = onnx.load(path)
    watched = ("Add", "Mul", "MatMul", "RMSNormalization", "Attention")
    names = [node.output[0] for node in graph.graph.node if node.op_type in watched]
    graph.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    session = onnxruntime.InferenceSession(graph.SerializeToString())
    steps, inputs = np.arange(32, dtype=np.int32), {port.name: port.shape for port in session.get_inputs()}
    feeds = {name: np.zeros(shape, np.float16) for name, shape in inputs.items()}
    feeds |= dict.fromkeys(["positions", "picks", "places"], steps) | {"order": steps[:, None]}
    feeds |= {"tokens": np.int32(tokens), "starts": np.int64([0]), "mask": np.tri(*inputs["mask"], dtype=bool)}
    return np.max([np.abs(value).max() for value in session.run(names, feeds)])
