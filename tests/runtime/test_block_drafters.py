"""DFlash and DSpark: batches, noise, trimming, the block's length, and what is refused. Logits: test_heads.py."""

import numpy as np
import pytest
import torch

import blocks
import foretree
import heads
from foretree.export import export
from foretree.export.checkpoint.drafts import open_draft
from foretree.export.checkpoint.files import Checkpoint
from foretree.export.checkpoint.source import SourceModel
from foretree.export.quantize.streaming import empty_caches, rows_of
from foretree.kernels.layout import PANEL
from foretree.runtime.drafters.neural.block import BlockDrafter
from foretree.runtime.model import internals_of
from foretree.runtime.tree import Node
from support import VOCABULARY, fix_latency, quick, random_tokens, save, together

KINDS = quick(blocks.EXPORTED, "dspark-speculators")


def error_of(seen, kind, rows=None):
    return heads.largest_error(seen, blocks.reference_for(kind, heads.deep_model(), rows))


@pytest.mark.parametrize("backend", quick(["cpu", "onnx"], "cpu"))
@pytest.mark.parametrize("kind", KINDS)
def test_a_batch_shares_a_pass_of_the_length_that_the_policy_chose(headed, monkeypatch, kind, backend):
    class Batched(heads.Spy):
        def guess(self, nodes):
            self.watched.length = 3
            if roots := [node for node in nodes if node.parent is None]:
                sizes.add(len(roots))
                first, *others = [Node(root.sequence, 8, root) for root in roots]
                # In the end, the first is asked about after a pass for the others alone.
                for step in roots, [first, *others], roots[1:], [first, Node(first.sequence, 9, first)]:
                    super().guess(step)
            return [[] for _ in nodes]

    fix_latency(monkeypatch, lambda rows: 1.0)
    with foretree.load(headed(kind, "none"), backend=backend, max_sequences=3) as model:
        spy, sizes = Batched(model, []), set()
        options = {"drafter": spy, "max_tokens": 7, "ignore_eos": True}
        together(model, *[(random_tokens(length, seed=length), options) for length in (3, 30, 20)])
    assert 3 in sizes
    assert error_of(spy.seen, kind, rows=3 + blocks.MEANINGS[kind][1]) < 1e-3


@pytest.mark.slow
def test_a_block_drafter_reads_the_states_of_a_hybrid(tmp_path):
    kind, layers = "dspark-liquid", ["conv", "conv", "full_attention", "conv"] * 2
    target = heads.deep_model(family="lfm2", layer_types=layers, block_multiple_of=20)
    checkpoint, head = save(target, tmp_path / "target"), blocks.save_head(kind, tmp_path / "head")
    bundle = export(checkpoint, tmp_path / "bundle", draft=head, quant="none", progress=False)
    assert heads.error_over_rounds(bundle, blocks.reference_for(kind, target)) < 1e-3


@pytest.mark.parametrize("kind", KINDS)
def test_every_depth_gets_the_noise_of_its_position(headed, kind):
    class Both(foretree.Drafter):
        def guess(self, nodes):
            if (root := nodes[0]).parent is None:
                chain = [root, child := Node(root.sequence, 8, root), Node(root.sequence, 9, child)]
                for node, guesses, logits in zip(chain, head.guess(chain), head.logits(chain), strict=True):
                    noise = internals_of(model).noise.at(node.sequence, node.position + 1)
                    pairs.append((guesses[0][0], int((logits + 2 * noise).argmax())))
            return [[]]

    with foretree.load(headed(kind, "none")) as model:
        head, pairs = internals_of(model).registry.neural, []
        model.generate([5, 6], drafter=Both(), tree=(1, 1, 1), temperature=2, seed=1, max_tokens=9, ignore_eos=True)
    assert len(pairs) > 15
    assert all(guessed == expected for guessed, expected in pairs)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dflash-windows", "dspark-liquid"])
def test_a_large_vocabulary_is_trimmed_to_the_frequent_tokens_and_the_text_s(headed, monkeypatch, kind):
    monkeypatch.setattr("foretree.runtime.drafters.neural.trimming.HEAD_TOKENS", VOCABULARY // 4)
    with foretree.load(headed(kind, "none")) as model:
        spy = heads.Spy(model, [])
        model.generate([*range(3, 40), 250], drafter=spy, tree=(2, 1), max_tokens=4, ignore_eos=True)
    reference = blocks.reference_for(kind, heads.deep_model())
    assert spy.seen
    for tokens, path, logits in spy.seen:
        scored = np.isfinite(logits)
        assert scored[: VOCABULARY // 4].all() and scored[tokens].all()
        assert scored.sum() <= VOCABULARY // 4 + PANEL * (2 + len(tokens) - 38)
        assert np.abs(logits - reference(tokens, path).numpy())[scored].max() < 1e-3


@pytest.mark.parametrize(("right", "row_cost", "expected"), [(5, 0.01, 5), (2, 0.05, 2), (5, 9, 1)])
def test_the_block_is_as_long_as_pays(headed, monkeypatch, right, row_cost, expected):
    """The head is right at its first depths, and as sure of itself at the others."""

    def guess(nodes):
        lengths.extend([head.length] * (nodes[0].parent is None))
        tokens = [(answer[node.position - 1] + (node.depth >= right)) % VOCABULARY for node in nodes]
        return [[(token, 0.9)] * (node.depth < head.length) for node, token in zip(nodes, tokens, strict=True)]

    fix_latency(monkeypatch, lambda rows: 1 + 0.01 * rows)
    monkeypatch.setattr(BlockDrafter, "block_seconds", lambda _, length, __: 0.1 + row_cost * (length - 1))
    with foretree.load(headed("dspark-speculators", "none")) as model:
        head, lengths, options = internals_of(model).registry.neural, [], {"max_tokens": 200, "ignore_eos": True}
        answer, head.guess = model.generate([5, 6], drafter="off", **options).tokens, guess
        assert model.generate([5, 6], drafter="dspark", **options).tokens == answer
    assert len(lengths) > 30
    assert np.median(lengths[len(lengths) // 2 :]) == expected


def opened(kind, folder, target, tensors=None, context=None, **changes):
    source, tensors = SourceModel(Checkpoint(target), context), blocks.random_tensors(kind) | (tensors or {})
    return open_draft(blocks.save_head(kind, folder, tensors, **changes), source, progress=False).spec, source.head


@pytest.mark.parametrize("kind", blocks.CONFIGS)
def test_every_layout_in_torch(deep_checkpoint, tmp_path, kind):
    """Exporting each would take too long."""
    source, tokens = SourceModel(Checkpoint(deep_checkpoint), None), random_tokens(12)
    draft, model = open_draft(blocks.save_head(kind, tmp_path), source, progress=False), source.model
    for parameter in model.parameters():
        parameter.data = source.parameters.value_of(parameter)
    head, spec, context = source.head, draft.spec, rows_of([tokens[:-1]])
    state = head.read(model(context, empty_caches(source.sizes, [tokens[:-1]]), None, head.taps).states, context.live)
    caches = head.store_context(context, state, [own.clone() for own in empty_caches(head.dimensions, [tokens * 2])])
    rows = rows_of([tokens[-1:] + [spec.mask_token] * (spec.block - 1)])
    rows = rows._replace(positions=rows.positions + 11, slots=rows.slots + 11, lengths=rows.lengths + 11)
    logits = head(model, rows._replace(mask=rows.mask | True), rows.mask, caches).logits[1 - spec.anchor_predicts :]
    parents = [tokens[-1], 9, 8, 7, 6]
    if spec.kind == "dspark":
        logits = head.after(torch.tensor(parents), logits, torch.arange(5), rows.live, None)
    reference = blocks.reference_for(kind, heads.deep_model())
    expected = torch.stack([reference(tokens, parents[1:depth]) for depth in range(1, 6)])
    assert spec.kind == kind[:6]
    assert (logits - (expected if draft.to_target is None else expected[:, draft.to_target])).abs().max() < 1e-3


def test_the_target_s_matrices_are_not_stored_twice(deep_checkpoint, tmp_path, caplog):
    target = heads.deep_model()
    copies = {"embed_tokens.weight": target.model.embed_tokens.weight, "lm_head.weight": target.lm_head.weight}
    head = opened("dspark", tmp_path, deep_checkpoint, copies)[1]
    assert (head.embed_tokens, head.lm_head, caplog.messages) == (None, None, [])


@pytest.mark.parametrize(
    ("kind", "changes", "context", "expected"),
    [
        ("dspark-speculators", {"sample_from_anchor": None}, None, (False, 6, [True, True])),
        ("dspark-speculators", {"sample_from_anchor": True}, None, (True, 6, [True, True])),
        ("dspark-speculators", {"sliding_window_non_causal": True}, 6, (False, 0, [False, False])),
        ("dflash", {"is_causal": True}, 50, (False, 50, [True, True])),
        ("dflash-windows", {}, 5, (False, 5, [True, False])),
    ],
)
def test_what_a_config_means(deep_checkpoint, tmp_path, kind, changes, context, expected):
    spec, head = opened(kind, tmp_path, deep_checkpoint, context=context, **changes)
    assert (spec.anchor_predicts, spec.window, head.settings.causal) == expected


@pytest.mark.parametrize(
    ("kind", "tensor", "changes", "message"),
    [
        ("dflash", None, {"architectures": ["DFlash2DraftModel"]}, "DFlash2 is not supported"),
        ("dflash", "layers.0.mlp_conv.base_kernel", {}, "DFlash2 is not supported"),
        ("dflash", "layers.0.self_attn.g_proj.weight", {}, "variant of DFlash, with layers.0.self_attn.g_proj"),
        ("dflash", None, {"output_multiplier": 0.5}, "output_multiplier = 0.5 is not supported"),
        ("dflash", None, {"block_size": 1}, "nothing to guess"),
        ("dflash", None, {"block_size": "6"}, "block_size must be of type int"),
        ("dflash", None, {"markov_rank": 8}, "lacks the matrix markov_head"),
        ("dflash-windows", None, {"is_causal": False}, "window that is not causal.* --context of up to 6"),
        ("dflash-windows", None, {"is_causal": True}, "both with and without a window"),
        ("dspark", None, {"markov_head_type": "rnn"}, "'rnn' is not supported"),
        ("dspark", "markov_head.gate_proj.weight", {}, "gated Markov head is not supported"),
        ("dspark", None, {"architectures": ["Gemma4DSparkModel"]}, "Gemma 4's layers is not supported"),
        ("dspark", None, {"num_target_layers": 36}, "with 36 layers, but this one has 8"),
        ("dspark", None, {"target_layer_ids": [1, 2, 8]}, "reads the layers"),
        ("dspark", None, {"target_layer_ids": [1, 2]}, "reads 192 values"),
        ("dspark", None, {"mask_token_id": VOCABULARY}, "is no token"),
        ("dspark", None, {"vocab_size": 320}, "vocabulary of 320"),
        ("dspark", None, {"hidden_size": 96}, "hidden size of 96"),
    ],
)
def test_what_cannot_run_is_refused_by_name(deep_checkpoint, tmp_path, kind, tensor, changes, message):
    with pytest.raises(foretree.ForetreeError, match=f"cannot draft for .*{message}"):
        opened(kind, tmp_path, deep_checkpoint, tensor and {tensor: torch.zeros(2, 2)}, **changes)
