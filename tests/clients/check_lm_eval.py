"""lm-eval's local-completions against its own transformers back end, on a task written here."""

import json

import lm_eval
import pytest
import torch
from lm_eval.tasks import TaskManager
from server.serving import KEY, serving

from support import PROMPT, tiny_tokenizer

QUESTIONS = ["the cat sat on", "è così 日本語", "there, then", PROMPT]
CHOICES = [" the mat", " that hat", " 日本", "s"]


def with_likeliest_answer(reference, question):
    """One choice is the model's own next token where that is text, so that `is_greedy` takes both values."""
    tokenizer = tiny_tokenizer()
    own = tokenizer.decode(reference(torch.tensor([tokenizer.encode(question)])).logits[0, -1].argmax())
    return {"question": question, "choices": [*CHOICES, own], "answer": 0}


def test_log_likelihoods_are_those_of_transformers(bundles, checkpoint, reference, tmp_path, monkeypatch):
    rows = [with_likeliest_answer(reference, question) for question in QUESTIONS]
    (data := tmp_path / "questions.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {
        "task": "cats",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(tmp_path / "datasets")},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "target_delimiter": "",
        "metric_list": [{"metric": "acc"}],
    }

    def scores(backend, arguments, **options):
        manager = TaskManager(include_defaults=False)
        outcome = lm_eval.simple_evaluate(backend, arguments, tasks=[dict(task)], task_manager=manager, **options)
        pairs = [pair for sample in outcome["samples"]["cats"] for pair in sample["filtered_resps"]]
        return [score for score, _ in pairs], [is_greedy for _, is_greedy in pairs]

    expected, greedy = scores("hf", {"pretrained": str(checkpoint), "dtype": "float32"}, device="cpu")
    assert len(expected) == len(QUESTIONS) * (len(CHOICES) + 1) and set(greedy) == {False, True}
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with serving(bundles("none"), "--threads", "1") as server:
        arguments = {"model": "tiny", "base_url": f"{server.url}/completions", "tokenizer": str(checkpoint)}
        for size in (1, 4):
            got = scores("local-completions", arguments, batch_size=size)
            assert got == (pytest.approx(expected, abs=1e-4), greedy)
