"""`foretree bench` and `foretree inspect`."""

import csv
import html.parser
import json
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import scipy.stats

from foretree import ForetreeError, __version__
from foretree.bench.prompts import read_cases, spread
from foretree.bench.spread import interval, verdict
from foretree.runtime.engines.cores import default_threads
from foretree.runtime.engines.cpu import instruction_set
from foretree.runtime.model import internals_of
from foretree.runtime.sampling.rules.verification import RULES
from foretree.runtime.system import cpu_name

ROOT = Path(__file__).parents[1]
IMPORTED = "peers", "turns", "block_authors"  # by the races and authors.py
SCRIPTS = sorted(path for path in ROOT.glob("bench/*.py") if path.stem not in IMPORTED)

LINES = ["one, é", "two\u2028halves"]
FORMS = {
    "prompts.txt": "\n".join(LINES),
    "strings.jsonl": "\n".join(json.dumps(line, ensure_ascii=False) for line in LINES),
    "prompts.jsonl": "\n".join(json.dumps({"prompt": line}) for line in LINES),
    "spec-bench": "\n".join(
        json.dumps({"question_id": 1, "category": "qa", "turns": [line, "more"]}) for line in LINES
    ),
    "list.json": json.dumps([{"text": line} for line in LINES], indent=1),
}


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_prompts_as_people_save_them(tmp_path, name, encoding):
    (tmp_path / name).write_bytes(f"\n{FORMS[name]}\n".replace("\n", "\r\n \r\n").encode(encoding))
    assert [case.prompt for case in read_cases(tmp_path / name)] == LINES


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("\n", "no prompts"),
        ('"a"\n{', "line 2 is not JSON"),
        ('"a"\n{"q": 1}', "line 2 has no prompt"),
        ("[" * 99999, "not JSON"),
        ('[\n"a",\n"b",\n]', "not JSON.*line [34]"),
    ],
    ids=range(5),
)
def test_bad_prompt_files(tmp_path, text, complaint):
    (tmp_path / "prompts.jsonl").write_text(text)
    with pytest.raises(ForetreeError, match=complaint):
        read_cases(tmp_path / "prompts.jsonl")


ROWS = [("code", 'Fix "this"; then\n\n\tthat, é'), ("all", "long, " * 30_000 + "end"), ("qa", "Why|not?")]


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize(("name", "encoding"), [("a.csv", "utf-8-sig"), ("A.TSV", "utf-8"), ("a.txt", "utf-16")])
def test_prompts_as_spreadsheets_save_them(tmp_path, delimiter, name, encoding):
    with (tmp_path / name).open("w", encoding=encoding, newline="") as file:
        rows = [[at, f" {prompt}", task.replace("all", ""), ""] for at, (task, prompt) in enumerate(ROWS)]
        csv.writer(file, delimiter=delimiter).writerows([[], ["", "Question ", "Category", ""], [""] * 4, *rows, []])
    assert [case[:2] for case in read_cases(tmp_path / name)] == ROWS


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", 'prompt\nOne, two\n"Why?"'),
        ("a.csv", "sep=;\nMy prompts, as of today;\n\nid;text\n1;One, two\nid;text\n2;Why?"),
        ("a.csv", 'id, prompt, task\n1, "One, two"\n2, Why?,'),
        ("a.csv", '"One, two"\nWhy?'),
        ("a.csv", "One, two\nWhy?"),
        ("a.csv", "```csv\nprompt\nOne, two\n;;\nWhy?\n```"),
        ("a.csv", '{"prompt": "One, two"}\n{"prompt": "Why?"}'),
    ],
)
def test_tables_as_people_type_them(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert [case.prompt for case in read_cases(tmp_path / name)] == ["One, two", "Why?"]


def test_lines_of_text_are_not_taken_for_a_table(tmp_path):
    for lines in ["Question, if I may", "a,b"], ["text", "prompt"], ["First this", "task,prompt"]:
        (tmp_path / "prompts.txt").write_text("\n".join(lines))
        assert [case.prompt for case in read_cases(tmp_path / "prompts.txt")] == lines


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("id;query\n1;Why?", "no column named prompt, text or question; it starts with 'id;query'"),
        ("User query\nWhy?", "no column named"),
        (",,\n", "no column named"),
        ("kind,query\nqa,Why?\ntext,Sum up\nqa,How?", "no column named"),
        ("task,prompt\n,\n", "no prompts"),
        ("question,text\na,b", "line 1: both 'question' and 'text'"),
        ('task,prompt,\na,"b\nc"\nd,One, two', "line 4 has more cells"),
        ("task,prompt\na,b\nc", "line 3 has nothing in the column 'prompt'"),
        ('task,prompt\na,"b\nc,d', "line 2: a cell that starts with a quote"),
    ],
)
def test_unclear_tables(tmp_path, text, complaint):
    (tmp_path / "prompts.csv").write_text(text)
    with pytest.raises(ForetreeError, match=complaint):
        read_cases(tmp_path / "prompts.csv")


def test_a_limit_takes_from_each_task(tmp_path):
    (path := tmp_path / "prompts.json").write_text(json.dumps([{"task": task, "prompt": "x"} for task in "aaabbc"]))
    assert [case.task for case in spread(read_cases(path), 4)] == list("abca")


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(dict(attributes))

    def handle_data(self, data):
        self.text += data


def test_every_drafter_and_rule_is_raced_and_text_stays_text(run, bundle, tmp_path):
    markup = '<script src="x">{{ 7 * 7 }}</script>'
    (tmp_path / "prompts.jsonl").write_text(json.dumps({"task": "<img src=x>", "prompt": markup}))
    flags = "--prompts", tmp_path / "prompts.jsonl", "--report", tmp_path / "page.html", "--regex", "<iframe>[ab]{20}"
    status, out, err = run("bench", bundle, "--json", "--temperature", 1, *flags)
    rows = json.loads(out)["results"]
    assert (status, err) == (0, "")
    assert {row["verify"] for row in rows} == {"keyed", *RULES}
    assert {"off", "auto", "model", "recycling", "lookahead"} < {row["drafter"] for row in rows}
    assert all(row["same_text"] == 1 for row in rows if row["verify"] == "keyed")
    assert (rows[0]["speedup"], rows[0]["tokens_per_round"]) == (1, 1)
    page = Page((tmp_path / "page.html").read_text())
    assert markup in page.text and "polyline" in page.tags
    assert not page.tags & {"script", "img", "iframe", "link"} and not page.attributes & {"src", "href"}


def test_each_run_starts_from_the_bundles_own_state(run, bundle, tmp_path):
    def tokens_per_round(count):
        (tmp_path / "prompts.txt").write_text("the same prompt\n" * count)
        flags = ["--drafter", "history", "--tree", "1,1,1", "--ignore-eos", "--json", "--prompts"]
        return json.loads(run("bench", bundle, *flags, tmp_path / "prompts.txt")[1])["results"][1]["tokens_per_round"]

    assert tokens_per_round(1) == tokens_per_round(3) == 1


def test_the_table_and_a_prompt_that_is_too_long(run, bundle):
    status, out, _ = run("bench", bundle, "--limit", 2, "--drafter", "suffix,model")
    assert status == 0
    assert [(line.split()[0], line.split()[-1]) for line in out.splitlines()[1:3]] == [
        ("off", "2/2"),
        ("suffix,model", "2/2"),
    ]
    assert re.search(r"\d\.\d\d-\d+\.\d\d +(tie|faster|slower)", out.splitlines()[2])
    assert all(fact in out.splitlines()[3] for fact in (__version__, cpu_name(), instruction_set()))
    status, _, err = run("bench", bundle)
    assert status == 1 and "line 5: the prompt has" in err


@pytest.mark.parametrize("prompts", [2, 5, 6, 40])
def test_the_interval_is_students(prompts):
    logs = np.random.default_rng(prompts).normal(0.1, 0.2, prompts)
    expected = scipy.stats.ttest_1samp(logs, 0).confidence_interval()
    assert np.log(interval(np.exp(logs.mean()), np.exp(logs))) == pytest.approx(expected, abs=0.003)


def test_noise_and_trifles_are_ties():
    assert interval(1.5, [1.5]) is None
    cases = [(1.2, (0.9, 1.6)), (1.01, (1.005, 1.015)), (1.2, (1.1, 1.3)), (0.9, (0.85, 0.95))]
    assert [verdict(*case) for case in cases] == ["tie", "tie", "faster", "slower"]


def test_inspect_opens_with_a_summary(run, own_bundle, model, monkeypatch):
    def summary():
        status, out, _ = run("inspect", own_bundle)
        assert status == 0
        return dict(re.fullmatch(r"([\w ]+): +(.+)", line).groups() for line in out.splitlines())

    facts, size = summary(), sum(path.stat().st_size for path in own_bundle.rglob("*") if path.is_file())
    assert next(iter(facts)) == "model" and facts["model"].startswith(model.info.name)
    assert facts["size"].startswith(f"{size / 1e6:.1f} MB") and f"{model.context} tokens" in facts["memory"]
    assert (facts["sampling"], facts["reasoning"], facts["kernels"]) == ("greedy", "none", model.info.instruction_set)
    assert "tagged JSON" in facts["tools"] and facts["this CPU"].startswith(f"{cpu_name()}, {default_threads()} thread")

    document = json.loads((own_bundle / "manifest.json").read_text())
    document["text"] = {"defaults": {"temperature": 0.6, "top_k": 20}}
    (own_bundle / "manifest.json").write_text(json.dumps(document))
    monkeypatch.setattr("foretree.kernels.library_path", lambda: None)
    facts = summary()
    assert facts["sampling"] == "temperature 0.6, top_k 20"
    assert "no chat template" in facts["tools"] and "no compiled kernels" in facts["kernels"]


def test_inspect(run, own_bundle, model, monkeypatch):
    status, out, _ = run("inspect", own_bundle, "--verify", "--ports")
    assert status == 0 and "[picked, 300]" in out and "match their hashes" in out
    caches = [
        tensor.size for runner in internals_of(model).runners.values() for tensor in runner.kv_cache.tensors.values()
    ]
    assert json.loads(run("inspect", own_bundle, "--json")[1])["memory"]["cpu"]["cache"] == sum(caches)
    monkeypatch.setattr("foretree.runtime.bundle.bundle.HASHED_AT_LOAD", 0)
    path = own_bundle / "cpu" / "target.weights"
    path.write_bytes(path.read_bytes()[::-1])
    assert run("inspect", own_bundle)[0] == 0
    assert "target.weights has changed" in run("inspect", own_bundle, "--verify")[2]


@pytest.mark.slow
@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.stem)
def test_each_script_starts(script, monkeypatch, capsys):
    monkeypatch.syspath_prepend(script.parent)
    monkeypatch.setattr("sys.argv", [script.name, "--help"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(script), run_name="__main__")
    assert capsys.readouterr().out.startswith("usage:")
