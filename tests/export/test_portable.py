"""The portable graphs, as files and as any back end runs them."""

import numpy as np
import onnx
import pytest
import torch

import foretree
from foretree.export import export
from foretree.runtime.bundle.manifest import read_manifest
from foretree.runtime.engines.ort import onnxruntime
from support import MARGINS, assert_same_until_a_tie, logits_of, on_portable_backends, random_tokens, save, tiny_model

FORMS = [("int4", "fp16"), ("int8", "fp16"), ("none", "fp16"), ("none", "fp32"), ("none", "bf16"), ("int4", "bf16")]


@pytest.mark.parametrize(("quant", "precision"), FORMS)
def test_every_file_is_standard_onnx_over_one_copy_of_the_weights(bundles, quant, precision):
    bundle = bundles(quant, "onnx", precision)
    manifest = read_manifest(bundle)
    graphs = manifest.lowerings["portable"].graphs
    assert list(graphs["target"].static_copies) == list(graphs["draft"].static_copies) == manifest.buckets
    assert sorted(path.name for path in bundle.rglob("*.weights")) == ["draft.weights", "target.weights"]
    for graph in graphs.values():
        for name in graph.file, *graph.static_copies.values():
            onnx.checker.check_model(bundle / name, full_check=True)
            model = onnx.load(bundle / name, load_external_data=False)
            assert [(opset.domain, opset.version) for opset in model.opset_import] == [("", 24)]
            axes = [axis for port in model.graph.input for axis in port.type.tensor_type.shape.dim]
            assert all(axis.dim_value for axis in axes) == (name != graph.file)


def test_a_static_copy_runs_as_the_docs_say_with_nothing_of_ours(bundles, reference):
    session = onnxruntime.InferenceSession(bundles("none", "onnx", "fp32") / "portable" / "target.4.onnx")
    feeds = {port.name: np.zeros(port.shape, np.float32) for port in session.get_inputs()}
    mask, rows = np.zeros(feeds["mask"].shape, bool), np.arange(4, dtype=np.int32)
    mask[:, :4] = [[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 0, 1, 1]]
    feeds |= {"tokens": np.int32([5, 6, 7, 8]), "positions": np.int32([0, 1, 1, 2]), "mask": mask}
    feeds |= {"picks": rows, "places": rows, "order": rows[:, None], "starts": np.int64([0])}
    (logits,) = session.run(["logits"], feeds)
    np.testing.assert_allclose(logits[[0, 2, 3]], reference(torch.tensor([[5, 7, 8]])).logits[0], atol=1e-4)


@on_portable_backends
@pytest.mark.parametrize(("quant", "bound"), [("none", 0.005), ("int8", 0.05), ("int4", 0.3)])
def test_fp16_is_close_and_parts_only_at_ties(bundles, reference, backend, quant, bound):
    tokens = random_tokens(150)
    expected = reference(torch.tensor([tokens])).logits[0].numpy()
    with foretree.load(bundles(quant, "onnx", "fp16"), backend=backend) as model:
        assert np.linalg.norm(logits_of(model, tokens) - expected) < bound * np.linalg.norm(expected)
        agreed = [
            assert_same_until_a_tie(
                model, tokens[: 20 * seed], MARGINS["fp16"], seed % 2, seed, max_tokens=50, tree=(2, 2, 1)
            )
            for seed in range(1, 7)
        ]
    assert sum(agreed) > 100


@pytest.mark.slow
def test_a_tied_matrix_is_stored_once(tmp_path):
    tied = tiny_model(tie_word_embeddings=True, max_position_embeddings=8)
    bundle = export(save(tied, tmp_path / "tied"), tmp_path / "bundle", quant="none", backend="cuda", progress=False)
    rotary_table = 128 * 16
    assert (bundle / "portable" / "target.weights").stat().st_size < 1.02 * 2 * (tied.num_parameters() + rotary_table)


def test_weights_past_two_gigabytes_are_found(bundles, tmp_path):
    bundle = bundles("none", "onnx", "fp32")
    model, gap = onnx.load(bundle / "portable" / "target.1.onnx", load_external_data=False), 5 << 30
    with (tmp_path / "target.weights").open("wb") as sparse:
        sparse.seek(gap)
        sparse.write((bundle / "portable" / "target.weights").read_bytes())
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        entry.value = str(int(entry.value) + gap) if entry.key == "offset" else entry.value
    (tmp_path / "far.onnx").write_bytes(model.SerializeToString())
    onnx.checker.check_model(tmp_path / "far.onnx")
    near, far = map(onnxruntime.InferenceSession, [bundle / "portable" / "target.1.onnx", tmp_path / "far.onnx"])
    types = {"tensor(int32)": np.int32, "tensor(int64)": np.int64, "tensor(bool)": bool, "tensor(float)": np.float32}
    feeds = {port.name: np.zeros(port.shape, types[port.type]) for port in near.get_inputs()}
    assert np.array_equal(far.run(["logits"], feeds), near.run(["logits"], feeds))


def test_weights_too_large_for_fp16_are_refused(tmp_path):
    loud = tiny_model()
    loud.model.norm.weight[0] = 1e6
    with pytest.raises(foretree.ForetreeError, match=r"too large for fp16.*bf16"):
        export(save(loud, tmp_path / "loud"), tmp_path / "bundle", backend="onnx", quant="none", progress=False)
    assert not (tmp_path / "bundle").exists()


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"backend": "cpu,tpu"}, "tpu"),
        ({"backend": []}, "backend must be one of"),
        ({"precision": "fp16"}, "precision is for"),
        ({"backend": "onnx", "precision": "fp8"}, "fp8"),
        ({"backend": "cuda", "precision": "bf16"}, "int4 to bf16"),
    ],
)
def test_bad_settings(checkpoint, tmp_path, settings, complaint):
    with pytest.raises(foretree.ForetreeError, match=complaint):
        export(checkpoint, tmp_path / "bundle", **settings)
