"""Heads and self-speculation keep the promises, and keep their states right through every way of reusing a cache."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from transformers import DynamicCache

import foretree
import heads
from foretree.export import export
from foretree.runtime.model import internals_of
from foretree.runtime.tree import Node
from support import CONTEXT, FAMILIES, outcome, quick, random_tokens, save, tiny_model

HEADS = ["eagle3", "eagle", "medusa", "mlp", "pard"]
BLOCKS = ["dflash-windows", "dspark-speculators"]
SELF = ["self:skip=2", "self:exit"]
OPTIONS = {"max_tokens": 20, "ignore_eos": True}


@pytest.mark.slow
@pytest.mark.parametrize("kind", HEADS + BLOCKS + SELF)
def test_same_text(headed, kind):
    with foretree.load(headed(kind, "none" if kind in ("pard", *BLOCKS, *SELF) else "int8"), max_sequences=3) as model:
        prompts = [[5], random_tokens(30), random_tokens(CONTEXT - 9, seed=1)]
        for temperature in 0, 0.9:
            options = OPTIONS | {"temperature": temperature, "seed": 4, "logprobs": 1}
            plain = [outcome(model.generate(prompt, drafter="off", **options)) for prompt in prompts]
            for choice in {}, {"drafter": "model", "tree": (2, 1, 1, 1)}, {"drafter": ["model", "suffix"]}:
                with ThreadPoolExecutor(3) as pool:
                    futures = [pool.submit(model.generate, prompt, **options, **choice) for prompt in prompts]
                assert [outcome(future.result()) for future in futures] == plain
                assert "tree" not in choice or all(future.result().stats.drafted for future in futures)
        assert model.generate([5, 6], temperature=1, verify="traversal", drafter="model", **OPTIONS).stats.drafted


@pytest.mark.parametrize("kind", quick(["eagle3", "mlp", *BLOCKS], "eagle3"))
def test_states_survive_a_saved_prefix_and_a_neighbour_s_cache(headed, kind, tmp_path):
    reference, prompt = heads.reference_for(kind, heads.deep_model()), random_tokens(70)
    with foretree.load(headed(kind, "none")) as model:
        model.save_prefix(prompt, tmp_path / "prefix")
    with foretree.load(headed(kind, "none"), max_sequences=2) as model:
        model.load_prefix(tmp_path / "prefix")
        for tokens in [*prompt[:33], 9], [*prompt, 9]:  # the first takes the empty cache, and copies its start
            spy = heads.Spy(model, [])
            assert model.generate(tokens, drafter=spy, tree=(1, 1), max_tokens=4).stats.reused_tokens == len(tokens) - 1
            assert heads.largest_error(spy.seen, reference) < 1e-3


@pytest.mark.parametrize("kind", quick(HEADS, "eagle3"))
def test_a_path_that_another_drafter_guessed_can_be_asked_about(headed, kind):
    class Late(heads.Spy):
        def guess(self, nodes):
            chain = [root := nodes[0], child := Node(root.sequence, 8, root), Node(root.sequence, 9, child)]
            steps = [[node] for node in chain] if internals_of(model).registry.neural.by_level else [chain]
            return [guesses for step in steps for guesses in heads.Spy.guess(self, step)][:1]

    with foretree.load(headed(kind, "none")) as model:
        model.generate(random_tokens(9), drafter=(spy := Late(model, [])), tree=(1,), max_tokens=5)
    assert len(spy.seen) == 9
    assert heads.largest_error(spy.seen, heads.reference_for(kind, heads.deep_model())) < 1e-3


def test_a_reduced_vocabulary_gets_the_target_s_noise(headed):
    class Both(foretree.Drafter):
        def guess(self, nodes):
            noise = internals_of(model).noise.at(nodes[0].sequence, nodes[0].position + 1)
            pairs.append((head.guess(nodes)[0][0][0], int((head.logits(nodes)[0] + 2 * noise).argmax())))
            return [[]]

    with foretree.load(headed("eagle3", "none")) as model:
        head, pairs = internals_of(model).registry.neural, []
        model.generate([5, 6], drafter=Both(), tree=(1,), temperature=2, seed=1, max_tokens=9, ignore_eos=True)
    assert len(pairs) > 5
    assert all(guessed == expected for guessed, expected in pairs)


def skipping_reference(kept):
    """transformers reads the committed tokens whole, and the root and its path with some sublayers silenced."""
    target = heads.deep_model()
    sublayers = [part for layer in target.model.layers for part in (layer.self_attn.o_proj, layer.mlp)]

    def logits(tokens, path):
        target(torch.tensor([tokens[:-1]]), None, None, past := DynamicCache())  # its keyword differs by release
        skipped = [part for part, runs in zip(sublayers, kept, strict=True) if not runs]
        hooks = [part.register_forward_hook(lambda _, __, output: output * 0) for part in skipped]
        found = target(torch.tensor([tokens[-1:] + path]), None, None, past).logits[0, -1]
        for hook in hooks:
            hook.remove()
        return found

    return logits


@pytest.mark.slow
def test_each_prompt_drafts_with_its_own_skip_set(headed):
    bundle, used = headed("self:skip=2", "none"), set()
    stored, target = np.load(bundle / "skips.npz"), heads.deep_model()
    assert (~stored["kept"]).sum(1).tolist() == [7, 7]
    assert (stored["kept"][0] != stored["kept"][1]).any()
    with foretree.load(bundle) as model:
        for prompt in (random_tokens(6, seed) for seed in range(6)):
            used.add(
                label := stored["labels"][
                    (stored["examples"] @ heads.states_of(target, prompt)[-1][-1].numpy()).argmax()
                ]
            )
            assert (
                heads.largest_error(heads.watch(model, prompt, 6).seen, skipping_reference(stored["kept"][label]))
                < 1e-3
            )
    assert used == {0, 1}


@pytest.mark.slow
def test_a_draft_that_does_not_pay_is_left_off_and_adds_no_weights(headed):
    with foretree.load(headed("self:exit", "none")) as model:
        assert "exit" not in [drafter.name for drafter in internals_of(model).requests.build([5], {}).drafters]
        graphs = internals_of(model).engine.graphs
    target, draft = (graphs[name].weights for name in ("target", "draft"))
    assert draft.file == target.file
    assert {name for name in draft.tensors if name.endswith(".values")} <= target.tensors.keys()


@pytest.fixture(scope="module")
def idle_checkpoint(tmp_path_factory):
    """As if trained for early exit: past its second layer, it does nothing."""
    target = heads.deep_model()
    for layer in target.model.layers[2:]:
        layer.self_attn.o_proj.weight.zero_()
        layer.mlp.down_proj.weight.zero_()
    return save(target, tmp_path_factory.mktemp("idle"))


@pytest.mark.slow
def test_the_search_finds_the_idle_sublayers(idle_checkpoint, tmp_path):
    stored = np.load(export(idle_checkpoint, tmp_path, draft="self:skip", progress=False) / "skips.npz")
    assert stored["kept"][0, :4].all()
    assert stored["agreement"].tolist() == [1.0]


@pytest.mark.slow
def test_a_model_with_experts_drafts_for_itself(tmp_path):
    target = tiny_model(family="olmoe", num_hidden_layers=4, **FAMILIES["olmoe"])
    for layer in target.model.layers[2:]:
        layer.self_attn.o_proj.weight.zero_()
        layer.mlp.experts.down_proj.zero_()
    bundle = export(save(target, tmp_path / "target"), tmp_path / "bundle", draft="self:skip", progress=False)
    with foretree.load(bundle) as model:
        result = model.generate([5], drafter="skip", tree=(1, 1, 1), **OPTIONS)
        assert result.tokens == model.generate([5], drafter="off", **OPTIONS).tokens
    assert result.stats.accepted == result.stats.drafted > 10


@pytest.mark.slow
def test_the_exit_follows_what_the_layers_would_have_guessed(idle_checkpoint, tmp_path):
    with foretree.load(export(idle_checkpoint, tmp_path, draft="self:exit", progress=False)) as model:
        drafter = internals_of(model).registry.neural
        assert drafter in internals_of(model).requests.build([5], {}).drafters
        assert model.generate([5], drafter="exit", tree=(1, 1, 1), max_tokens=21, ignore_eos=True).stats.rounds == 6
        drafter.agreement = np.array([0.0, 0.0, 0.0, 0.3])
        drafter._choose()
        assert drafter._exit == 3
        for _ in range(2):
            model.generate([5], drafter="exit", tree=(1,), max_tokens=280, ignore_eos=True)
        assert drafter._exit == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"draft": "self:skip=9"}, "none of self:exit"), ({"draft": "self:exit", "backend": "onnx"}, "cpu alone")],
)
def test_bad_self_drafts(deep_checkpoint, tmp_path, settings, message):
    with pytest.raises(foretree.ForetreeError, match=message):
        export(deep_checkpoint, tmp_path / "bundle", **settings)
