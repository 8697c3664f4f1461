"""A row's logits depend on its path alone."""

import random

import numpy as np
import pytest

import foretree
from foretree import kernels
from foretree.runtime.cache.kv_cache import Row
from foretree.runtime.model import internals_of
from support import FAMILIES, logits_of, quick, random_tokens


def random_tree(size, seed):
    chooser = random.Random(seed)
    return [-1] + [chooser.randrange(max(0, node - 4), node) for node in range(1, size)]


def path_to(node, parents):
    return [] if node < 0 else [*path_to(parents[node], parents), node]


@pytest.mark.parametrize("quant", ["int4", "int8", "none"])
def test_every_tree_node_equals_plain_decoding(bundles, monkeypatch, quant):
    prefix, cases = random_tokens(141), []
    with foretree.load(bundles(quant), threads=1) as model:
        for size in 1, 3, 8, 13, 32:  # one for each bucket
            tokens, parents = random_tokens(size, seed=size), random_tree(size, seed=size)
            paths = [[tokens[step] for step in path_to(node, parents)] for node in range(size)]
            expected = np.stack([logits_of(model, prefix + path, chunk=1)[-1] for path in paths])
            cases.append((tokens, parents, expected, logits_of(model, [*prefix, *paths[-1], 7], chunk=1)[-1]))

    for name in kernels.instruction_sets():
        monkeypatch.setenv("FORETREE_ISA", name)
        for threads, chunk in (1, 128), (2, 33), (3, 7):
            with foretree.load(bundles(quant), threads=threads) as model:
                target = internals_of(model).loop.target
                kv_cache, cache = target.kv_cache, target.kv_cache.sequences[0]
                for start in range(0, len(prefix), chunk):
                    target.prefill(cache, prefix[start : start + chunk])
                for tokens, parents, expected, after_commit in cases:
                    kv_cache.rewind(cache, len(prefix))
                    kv_cache.begin(cache)
                    target.run(
                        [Row(cache, kv_cache.open(cache, *node), True) for node in zip(tokens, parents, strict=True)]
                    )
                    assert target.buffers["logits"].host[: len(tokens)].tobytes() == expected.tobytes()
                    kv_cache.commit({cache: path_to(len(tokens) - 1, parents)})
                    target.run([Row(cache, kv_cache.open(cache, 7, -1), True)])
                    assert target.buffers["logits"].host[0].tobytes() == after_commit.tobytes()


@pytest.mark.parametrize("family", quick(FAMILIES, "qwen3_5_text"))
def test_every_tree_node_of_each_family(families, family):
    prefix, tokens, parents = random_tokens(35), random_tokens(19, seed=1), random_tree(19, seed=0)
    paths = [[tokens[step] for step in path_to(node, parents)] for node in range(19)]
    bundle = families(family, "none" if family == "qwen3_5_text" else "int8")[1]
    with foretree.load(bundle, backend="cpu", threads=1) as model:
        expected = np.stack([logits_of(model, prefix + path, chunk=1)[-1] for path in [*paths, [*paths[-1], 7]]])
    with foretree.load(bundle, backend="cpu", threads=3) as model:
        target = internals_of(model).loop.target
        kv_cache, cache, logits = target.kv_cache, target.kv_cache.sequences[0], target.buffers["logits"].host
        target.prefill(cache, prefix)
        target.run([Row(cache, kv_cache.open(cache, *node), True) for node in zip(tokens, parents, strict=True)])
        assert logits[:19].tobytes() == expected[:19].tobytes()
        kv_cache.commit({cache: path_to(18, parents)})
        target.prefill(cache, [7], picks=1)
        assert logits[0].tobytes() == expected[19].tobytes()
