import io
import os
import shutil
import socket
import subprocess
import sys
import threading

import pytest

import foretree
from foretree.cli import main
from foretree.runtime.engines.gpu.plan_cache import CacheEntry
from support import PROMPT


def test_generate_mirrors_the_library(run, bundle, model):
    flags = "--max-tokens 12 --temperature 0.9 --seed 4 --top-k 20 --logit-bias 70=3 --drafter suffix,model --stats"
    status, out, err = run("generate", bundle, PROMPT, *flags.split())
    expected = model.generate(PROMPT, max_tokens=12, temperature=0.9, seed=4, top_k=20, logit_bias={70: 3})
    assert (status, out) == (0, expected.text + "\n")
    assert "12 tokens at" in err


@pytest.mark.parametrize("saved", [b"a\nb", b"\xef\xbb\xbfa\r\nb", "a\r\nb".encode("utf-16")])
def test_a_prompt_from_standard_input(run, bundle, model, saved):
    expected = model.generate([{"role": "user", "content": "a\nb"}], max_tokens=9).text
    assert run("generate", bundle, "-", "--chat", "--max-tokens", 9, stdin=saved) == (0, expected + "\n", "")


@pytest.mark.parametrize(
    ("words", "piped", "prompt"),
    [
        (["Sum up:"], b"a\r\nb", "Sum up:\n\na\nb"),
        (["--seed", 1, "Sum up:"], b" \n", "Sum up:"),
        (["Sum up:", "--no-stdin"], b"a", "Sum up:"),
        ([], b"a b", "a b"),
    ],
)
def test_piped_input_joins_the_prompt(run, bundle, model, words, piped, prompt):
    expected = model.generate([{"role": "user", "content": prompt}], max_tokens=9)
    status, out, err = run("generate", bundle, *words, "--chat", "--max-tokens", 9, "--stats", stdin=piped)
    assert (status, out) == (0, expected.text + "\n") and f"[{expected.stats.prompt_tokens} prompt tokens" in err


@pytest.fixture
def reading(bundle, model, monkeypatch, capsys):
    """Runs `generate` on a standard input. Returns whether it joined "more" to the prompt, and any note."""
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("foretree.cli.piped.WAIT_SECONDS", 0.05)
    monkeypatch.setattr("os.tcgetpgrp", lambda _: 0, raising=False)  # the tests may be part of a typed pipeline
    lengths = [len(model.tokenize(prompt)) for prompt in ("x", "x\n\nmore")]

    def reading(stdin, *flags):
        monkeypatch.setattr("sys.stdin", stdin)
        assert main(["generate", str(bundle), "x", "--max-tokens", "1", "--stats", *flags]) == 0
        *notes, stats = capsys.readouterr().err.splitlines()
        return bool(lengths.index(int(stats[1:].split()[0]))), "".join(notes)

    return reading


def test_an_inherited_standard_input_is_left_alone(reading, tmp_path):
    (path := tmp_path / "lines").write_bytes(b"read\nmore")
    with open(os.devnull) as nothing, path.open("a") as unreadable:  # noqa: PTH123
        assert [reading(stdin) for stdin in (sys.stdin, None, nothing, unreadable)] == [(False, "")] * 4
    assert reading(nothing) == (False, "")  # now closed
    assert reading(io.StringIO("more")) == (True, "")
    with path.open() as shared:  # as in `while read line; do ...; done < lines`
        os.lseek(shared.fileno(), 5, os.SEEK_SET)
        joined, note = reading(shared)
        assert not joined and "another program" in note
        assert reading(shared, "--stdin") == (True, "")
        assert reading(shared) == (False, "")


@pytest.mark.skipif(sys.platform == "win32", reason="a socket is no file there")
@pytest.mark.parametrize("ends", [os.pipe, lambda: [end.detach() for end in socket.socketpair()]])
@pytest.mark.parametrize(("flags", "patience"), [([], 30), (["--stdin"], 0)])
def test_a_silent_pipe_is_reported_and_a_slow_one_awaited(reading, monkeypatch, ends, flags, patience):
    ours, theirs = ends()
    with os.fdopen(ours) as stdin:
        joined, note = reading(stdin)
        assert not joined and "no input came" in note
        monkeypatch.setattr("foretree.cli.piped.WAIT_SECONDS", patience)
        threading.Timer(0.3, lambda: (os.write(theirs, b"more"), os.close(theirs))).start()
        assert reading(stdin, *flags) == (True, "")


def test_a_closed_standard_error(run, bundle, monkeypatch):
    monkeypatch.setattr("sys.stderr", None)
    assert run("generate", bundle, PROMPT, "--regex", "fine")[:2] == (0, "fine\n")


def test_a_schema_may_be_inline(run, bundle, tmp_path, monkeypatch):
    long = f' {{"const": [1, 2], "description": "{"x" * 300}"}}'
    assert run("generate", bundle, PROMPT, "--json-schema", long) == (0, "[1, 2]\n", "")
    assert run("chat", bundle, "--json-schema", long, stdin=b"hi") == (0, "[1, 2]\n", "")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "{a}.json").write_text('{"const": 3}')
    assert run("generate", bundle, PROMPT, "--json-schema", "{a}.json") == (0, "3\n", "")


def test_chat_keeps_its_history(run, bundle, model):
    def answer(*texts):
        roles = ["system", "user", "assistant", "user"]
        return model.generate(
            [{"role": r, "content": t} for r, t in zip(roles, texts, strict=False)], max_tokens=9
        ).text

    first = answer("hi", "one")
    typed = b"\xef\xbb\xbfone\r\n\r\ntwo\n/clear\none\n/exit\nunread\n"
    status, out, _ = run("chat", bundle, "--system", "hi", "--max-tokens", 9, stdin=typed)
    assert (status, out) == (0, f"{first}\n{answer('hi', 'one', first, 'two')}\n{first}\n")


def test_chat_forgets_old_turns_when_the_context_is_full(run, bundle):
    status, _, err = run("chat", bundle, "--max-tokens", 9, stdin=f"{PROMPT}\n".encode() * 12)
    assert status == 0 and "context is full" in err


def test_a_piped_chat_sends_other_slashes_and_ends_at_an_error(run, bundle):
    status, out, err = run("chat", bundle, "--regex", "ok", stdin=f"/help\n/think\n{'x' * 999}\nunread".encode())
    assert (status, out, err.count("\n")) == (1, "ok\nok\n", 1) and "tokens" in err


def test_a_hub_name_is_exported_once(run, checkpoint, monkeypatch, tmp_path):
    fetched = []
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, **_: fetched.append(name) or checkpoint)
    first = run("generate", "someone/tiny", PROMPT, "--max-tokens", 5)
    assert first[0] == 0 and "Exported to" in first[2] and set(fetched) == {"someone/tiny"}
    with foretree.load(cached := next(tmp_path.glob("cache/*/*/someone--tiny*"))) as model:
        assert (model.info.name, model.info.revision) == ("someone/tiny", checkpoint.name)
    assert f"hub commits: target {checkpoint.name}\n" in run("inspect", cached)[1]
    fetched.clear()
    assert run("inspect", "someone/tiny") == run("inspect", cached)
    assert (run("generate", "someone/tiny", PROMPT, "--max-tokens", 5), fetched) == ((0, first[1], ""), [])


@pytest.mark.parametrize(
    ("existing", "flags", "exported"),
    [
        ([], [], {"context": None}),
        (["someone/notes.txt"], ["--context", 2048], {"context": None}),
        ([], ["--context", 16384], {"context": 16384}),
        (["someone/other/manifest.json"], [], None),
    ],
)
def test_what_is_taken_for_a_hub_name(run, tmp_path, monkeypatch, existing, flags, exported):
    calls = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("foretree.export.export", lambda *_, context, **__: calls.append({"context": context}))
    for path in map(tmp_path.joinpath, existing):
        path.parent.mkdir(parents=True)
        path.touch()
    assert "no bundle at" in run("generate", "someone/tiny", PROMPT, *flags)[2]
    assert calls == ([exported] if exported else [])


def test_each_setting_of_a_hub_name_has_its_own_bundle(run, bundle, monkeypatch, tmp_path):
    calls = []
    monkeypatch.setattr(
        "foretree.export.export",
        lambda *given, **how: (calls.append((given[0], how)), shutil.copytree(bundle, given[1])),
    )
    settings = [[], ["--quant", "int4"], ["--revision", "refs/pr/1"], ["--lora", "a/b"], ["--draft", "a/b"]]
    for flags in settings * 2:
        assert run("generate", "someone/tiny/a.gguf", PROMPT, "--max-tokens", 1, *flags)[0] == 0
    found = [
        [f"--{name}", how[name]] for _, how in calls for name in ("quant", "revision", "lora", "draft") if how[name]
    ]
    assert (len(calls), calls[0][0], found) == (5, "someone/tiny/a.gguf", settings[1:])
    shutil.copytree(bundle, tmp_path / "cache/foretree/bundles-1/someone--old+int4+cpu")  # as release 0.1 named it
    assert (run("generate", "someone/old", PROMPT, "--max-tokens", 1)[0], len(calls)) == (0, 5)


def test_the_cache_is_listed_and_removed(run, bundle, tmp_path):
    root = tmp_path / "cache" / "foretree"
    assert run("cache", "list") == (0, f"Nothing is cached in {root}\n", "")
    for name in "a--tiny+cpu", "a--tiny+quant=int4+cpu", "a--tiny2+cpu", ".foretree-partial-0":
        shutil.copytree(bundle, root / "bundles-1" / name)
    (root / "bundles-1" / "a--tiny2+cpu" / "manifest.json").write_text("{")
    (root / "bundles-1" / "linked").symlink_to(kept := shutil.copytree(bundle, tmp_path / "kept"))
    CacheEntry("tensorrt", "name", "conditions").write(memoryview(bytes(3_000_000)))
    lines = run("cache", "list")[1].splitlines()
    names = ["a--tiny+cpu", "a--tiny+quant=int4+cpu", "a--tiny2+cpu", "linked", "tensorrt"]
    assert [line.split()[0] for line in lines[1:-1]] == names
    assert ", int4" in lines[1] and "cannot read" in lines[3] and lines[5].endswith(" 3 MB")
    for wrong in [], ["a/tiny", "--all"], ["a/tiny", "absent"], [".."], [kept]:
        status, _, err = run("cache", "remove", *wrong)
        assert (status, err.count("\n"), run("cache", "list")[1].splitlines()) == (1, 1, lines)
    assert run("cache", "remove", "a/tiny", "a--tiny+cpu")[1].count("Removed") == 2
    assert sorted(path.name for path in root.glob("bundles-1/*")) == names[2:4]
    assert run("cache", "remove", "--all")[1].count("Removed") == 3
    assert list(root.rglob("*")) == [root / "bundles-1"] and (kept / "manifest.json").exists()


def test_missing_kernels_are_named_before_anything_is_downloaded(run, monkeypatch, tmp_path):
    monkeypatch.setattr("foretree.kernels.library_path", lambda: None)
    monkeypatch.setattr("huggingface_hub.snapshot_download", None)
    assert "no compiled kernels" in run("generate", "someone/tiny", PROMPT)[2]
    assert "no compiled kernels" in run("export", "someone/tiny", "-o", tmp_path / "bundle", "--warm", 99)[2]


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["generate", "absent", "x"], "no bundle at absent"),
        (["generate", "BUNDLE", ""], "empty"),
        (["generate", "BUNDLE", "x", "--top-p", "7"], "top_p"),
        (["generate", "BUNDLE", "x", "--seed", "x"], "--seed"),
        (["generate", "BUNDLE", "x", "--logit-bias", "7"], "token id, ="),
        (["generate", "BUNDLE", "x", "--quant", "int8"], "hub name"),
        (["generate", "BUNDLE", "x", "--revision", "main"], "--revision goes with a hub name"),
        (["generate", "someone/tiny", "x", "--lora", "./adapter"], "not a hub name"),
        (["generate", "BUNDLE", "-"], "not UTF-8"),
        (["generate", "BUNDLE", "x"], "not UTF-8"),
        (["generate", "BUNDLE", "--no-stdin"], "no prompt"),
        (["generate", "BUNDLE", "x", "--json-schema", "{type: 1}"], "'{type: 1}' is not JSON: Expecting"),
        (["chat", "BUNDLE", "--json-schema", __file__], "test_cli.py is not JSON"),
        (["bench", "BUNDLE", "--json-schema", "absent.json"], "cannot read absent.json"),
        (["bench", "BUNDLE", "--json-schema", ""], "--json-schema is empty"),
        (["generate", "BUNDLE", "x" * 999], "999 tokens"),
        (["chat", "BUNDLE", "--drafter", "magic"], "magic"),
        (["export", "./absent", "-o", "nowhere"], "no checkpoint"),
        (["generate", "BUNDLE", "x", "--grammar", "absent"], "cannot read absent"),
        (["generate", "BUNDLE", "x", "--prefix", "absent"], "cannot read the prefix cache"),
        (["bench", "BUNDLE", "--limit", "1", "--drafter", "suffix", "--verify", "block"], "not exact"),
        (["bench", "BUNDLE", "--report", "absent/page.html"], "cannot write the report"),
        (["inspect", "absent"], "no bundle"),
        (["inspect", "BUNDLE", "--draft", "off"], "--draft goes with a hub name"),
        (["serve", "BUNDLE", "--port", "70000"], "--port"),
        (["serve", "BUNDLE", "--allow-origin", "example.org"], "--allow-origin"),
        ([], "required"),
    ],
)
def test_errors_are_one_line(run, bundle, arguments, complaint):
    status, out, err = run(*(bundle if word == "BUNDLE" else word for word in arguments), stdin=b"\xff")
    assert status != 0 and out == "" and complaint in err and err.count("\n") == 1


def test_a_closed_pipe_is_quiet(bundle):
    command = [sys.executable, "-m", "foretree", "generate", bundle, PROMPT, "--ignore-eos"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""


def test_files_that_generate_reads_and_writes(run, bundle, tmp_path):
    (tmp_path / "schema.json").write_bytes(b'\xef\xbb\xbf{\r\n"const": [1, 2]\r\n}\r\n')
    saving = "--save-prefix", tmp_path / "prefix", "--save-drafter-state", tmp_path / "state"
    loading = (
        "--prefix",
        tmp_path / "prefix",
        "--drafter-state",
        tmp_path / "state",
        "--corpus",
        tmp_path / "schema.json",
    )
    for flags in saving, loading:
        assert run("generate", bundle, PROMPT, "--json-schema", tmp_path / "schema.json", *flags) == (0, "[1, 2]\n", "")
