"""Weights that do not fit in memory, and large tables, are mapped instead of read."""

import sys

import numpy as np
import pytest

import foretree
from foretree.runtime import system
from foretree.runtime.engines import cpu, memory
from foretree.runtime.model import internals_of
from support import logits_of, random_tokens


def mapped_and_logits(bundle):
    with foretree.load(bundle, threads=2, backend="cpu") as model:
        engine = internals_of(model).engine
        weights = engine.graphs["target"].weights
        arrays = {name: engine._files[weights.file][cpu.span_of(tensor)] for name, tensor in weights.tensors.items()}
        return {name: not array.flags.writeable for name, array in arrays.items()}, logits_of(model, random_tokens(9))


def test_weights_are_mapped_only_if_they_do_not_fit(bundle, monkeypatch, caplog):
    mapped, expected = mapped_and_logits(bundle)
    assert not any(mapped.values()) and "mapped" not in caplog.text
    monkeypatch.setattr(memory, "free_memory", lambda: 1000)
    mapped, logits = mapped_and_logits(bundle)
    assert all(mapped.values()) and "so it is mapped" in caplog.text
    assert np.array_equal(logits, expected)


def test_a_large_table_is_mapped_unless_it_is_also_multiplied(bundle, monkeypatch):
    _, expected = mapped_and_logits(bundle)
    monkeypatch.setattr(cpu, "LARGE_TABLE", 2000)
    mapped, logits = mapped_and_logits(bundle)
    assert [name for name in mapped if mapped[name]] == ["model.embed_tokens.weight.values"]
    assert np.array_equal(logits, expected)

    nodes_of = cpu.nodes_of
    monkeypatch.setattr(cpu, "nodes_of", lambda model: [*nodes_of(model), ("Linear", list(mapped))])
    assert not any(mapped_and_logits(bundle)[0].values())


def test_tables_take_no_memory_and_do_not_count_against_it(tmp_path, monkeypatch, caplog):
    data, reserved = np.random.default_rng(0).bytes(9000), []
    (path := tmp_path / "weights").write_bytes(data)
    spans = [range(8100, 9000), range(0, 10), range(64, 100), range(128, 8000), range(8000, 8064)]
    monkeypatch.setattr(memory, "free_memory", lambda: 2000)
    monkeypatch.setattr(memory, "zeroed_bytes", lambda size: reserved.append(size) or np.zeros(size, np.uint8))
    loaded = memory.load_weights(path, spans, [spans[3]], 2)
    assert [loaded[span].tobytes() for span in spans] == [data[span.start : span.stop] for span in spans]
    assert reserved == [100, 1000] and not caplog.text
    with pytest.raises(ValueError, match="too short"):
        memory.load_weights(path, [range(9001)], [], 2)


V2 = {"memory.max": "5000", "memory.current": "4000", "memory.stat": "anon 9\nactive_file 200\ninactive_file 30"}
V1 = {"memory.limit_in_bytes": "900", "memory.usage_in_bytes": "800", "memory.stat": "total_inactive_file 7"}


@pytest.mark.skipif(sys.platform != "linux", reason="cgroups are Linux's")
@pytest.mark.parametrize(
    ("own", "folder", "files", "expected"),
    [
        ("0::/", "", V2, 1230),
        ("0::/", "", V2 | {"memory.max": "max"}, 8192),
        ("0::/a/b", "a", V2 | {"memory.high": "4500"}, 730),
        ("0::/a/b", "c", V2, 8192),
        ("4:memory:/docker/x", "memory", V1, 107),
        ("4:memory:/x\n1:cpu:/", "memory/x", V1, 107),
        ("4:memory:/x", "memory/x", V1 | {"memory.limit_in_bytes": "9223372036854771712"}, 8192),
        ("not a cgroup", "", {}, 8192),
    ],
)
def test_free_memory_respects_the_limit(tmp_path, monkeypatch, own, folder, files, expected):
    (tmp_path / folder).mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (tmp_path / folder / name).write_text(text + "\n")
    for name, text in ("OWN_CGROUPS", own), ("MEMORY_INFO", "MemFree:  1 kB\nMemAvailable:  8 kB\nHugePages_Free:  0"):
        (tmp_path / name).write_text(text + "\n")
        monkeypatch.setattr(system, name, tmp_path / name)
    monkeypatch.setattr(system, "CGROUPS", tmp_path)
    assert system.free_memory() == expected
