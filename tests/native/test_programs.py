"""foretree-run, here and on the other architecture; and a user's project."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

import foretree
from foretree.version import __version__
from native.builds import EMULATOR, ROOT, run
from native.client import under
from support import PROMPT

pytestmark = pytest.mark.slow
PROJECT = """
cmake_minimum_required(VERSION 3.20)
project(answer C)
find_package(foretree 0.2 REQUIRED)
add_executable(answer answer.c)
target_compile_options(answer PRIVATE -std=c99 -Wall -Wextra -pedantic -Werror)
target_link_libraries(answer PRIVATE foretree::foretree)
"""


def output_of(*command, stdin=b""):
    done = subprocess.run(list(map(str, command)), input=stdin, capture_output=True, check=False)
    return done.returncode, done.stdout.decode(), done.stderr.decode()


@pytest.mark.parametrize(
    "flags",
    [
        "--max-tokens 20",
        "--chat --max-tokens 40 --temperature 0.9 --seed -3 --drafter off --threads 1",
        "--system be --temperature 2 --seed 7 --top-k 30 --top-p 0.9 --min-p 0.01 --stop at --stop e --context 90",
        "--ignore-eos --max-tokens 30 --repetition-penalty 1.2 --frequency-penalty 0.3 --presence-penalty -1",
    ],
)
def test_it_prints_what_the_python_command_does(build, bundle, run, flags):
    expected = run("generate", bundle, PROMPT, "--no-stdin", *flags.split())[1]
    assert output_of(build / "foretree-run", bundle, PROMPT, *flags.split()) == (0, expected, "")


def test_standard_input_prefixes_and_stats(build, bundle, tmp_path):
    command, prefix = [build / "foretree-run", bundle, "--max-tokens", 9, "--ignore-eos"], tmp_path / "prefix"
    clean = output_of(*command, "the\ncat\nsat", "--save-prefix", prefix)[1]
    status, text, stats = output_of(
        *command, "-", "--stats", "--prefix", prefix, stdin="\ufeffthe\rcat\r\nsat".encode()
    )
    assert (status, text) == (0, clean)
    assert "; 9 tokens at " in stats
    assert output_of(build / "foretree-run", "--version")[1] == f"foretree-run {__version__}\n"


@under("address")
def test_a_slip_is_named(build, bundle):
    for arguments, stdin, cause in [
        ([bundle], b"", "one prompt"),
        (["absent", "a"], b"", "no bundle at absent"),
        ([bundle, ""], b"", "is empty"),
        ([bundle, "-"], b"\xff", "UTF-8"),
        ([bundle, "-"], "a".encode("utf-16"), "UTF-8"),
        ([bundle, "a", "--max-tokens", "1.5"], b"", "--max-tokens"),
        ([bundle, "a", "--max-tokens", "-1"], b"", "--max-tokens"),
        ([bundle, "a", "--seed", "9" * 30], b"", "--seed"),
        ([bundle, "a", "--temperature", "-1"], b"", "temperature"),
        ([bundle, "a", "--drafter", "ngram"], b"", "auto or off"),
        ([bundle, "a", "--regex", "a"], b"", "--regex"),
        ([bundle, "a", "--t", "1"], b"", "ambiguous"),
    ]:
        status, text, error = output_of(build / "foretree-run", *arguments, stdin=stdin)
        assert (status in (1, 2), text, cause in error, "Sanitizer" in error) == (True, "", True, False), error


@pytest.mark.parametrize(("kind", "name"), [("pair", "int4"), ("family", "lfm2_moe"), ("shipped", "mtp")])
def test_the_other_architecture_writes_the_same(built, named, kind, name):
    arguments = named(kind, name), f"{PROMPT} è 日本語", "--chat", "--max-tokens", 40, "--temperature", 1, "--seed", 3
    here = output_of(built("release") / "foretree-run", *arguments, "--ignore-eos")
    assert len(here[1]) > 20
    assert output_of(*EMULATOR, built("other") / "foretree-run", *arguments, "--ignore-eos")[:2] == (0, here[1])


def test_a_users_project_finds_the_installed_package(build, bundle, tmp_path):
    run("cmake", "--install", build, "--prefix", tmp_path / "first")
    prefix = Path(shutil.move(tmp_path / "first", tmp_path / "moved"))
    assert sum(path.lstat().st_size for path in prefix.rglob("*")) < 40e6
    (tmp_path / "CMakeLists.txt").write_text(PROJECT)
    shutil.copy(ROOT / "examples" / "answer.c", tmp_path)
    run("cmake", "-S", tmp_path, "-B", tmp_path / "build", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", tmp_path / "build")
    libraries = next(prefix.rglob("pkgconfig")).parent
    flags = run(
        "pkg-config", "--cflags", "--libs", "foretree", env=os.environ | {"PKG_CONFIG_PATH": libraries / "pkgconfig"}
    )
    run("cc", tmp_path / "answer.c", "-o", tmp_path / "by-hand", *flags.split(), f"-Wl,-rpath,{libraries}")
    with foretree.load(bundle) as model:
        expected = model.generate([{"role": "user", "content": PROMPT}], max_tokens=200).text + "\n"
    (home := tmp_path / "home").mkdir()
    for program in (
        [tmp_path / "build" / "answer"],
        [tmp_path / "by-hand"],
        [prefix / "bin" / "foretree-run", "--chat", "--max-tokens=200"],
    ):
        assert output_of("env", "-i", f"HOME={home}", *program, bundle, PROMPT) == (0, expected, "")
    assert not list(home.iterdir())  # ONNX Runtime's telemetry would keep files there
    exported = run("nm", "-D", "--defined-only", "--format=just-symbols", libraries / "libforetree.so").split()
    assert [name for name in exported if f" {name}(" not in (build / "foretree.h").read_text()] == []
