"""tensorrt-rtx builds real engines, which it can do with no GPU. Building one says nothing of its numbers."""

import numpy as np
import pytest

import foretree
from foretree.runtime.engines.gpu.plans import PlanBuilder
from foretree.runtime.engines.stock import StockEngine
from foretree.runtime.model import internals_of
from support import FAMILIES

trt = pytest.importorskip("tensorrt_rtx")
pytestmark = pytest.mark.slow


def build_plans(bundle, monkeypatch, **loading):
    """Builds every graph with the profiles that a load would ask for. Returns plans, and their weights' sizes."""
    monkeypatch.setattr(
        StockEngine, "__init__", lambda self, bundle, threads: super(StockEngine, self).__init__(bundle)
    )
    monkeypatch.setattr(StockEngine, "start", lambda self: None)
    monkeypatch.setattr("foretree.runtime.engines.base.Binding.__call__", lambda self: None)
    builder, plans = PlanBuilder(trt, "SM89"), {}
    with foretree.load(bundle, backend="onnx", **loading) as model:
        for name, graph in internals_of(model).engine.graphs.items():
            bindings = [binding for binding in internals_of(model).engine.bindings if binding.graph == name]
            plan = builder.build(bundle / graph.file, bindings)
            if graph.weights:
                plans[name] = plan, (bundle / graph.weights.file).stat().st_size
    assert [message for message in builder.messages if "unused" in message.lower()] == []
    return plans


@pytest.mark.parametrize(
    ("quant", "precision", "max_sequences"),
    [("int4", "fp16", 1), ("int8", "fp16", 3), ("int4", "bf16", 1), ("none", "fp32", 1)],
)
def test_a_tiny_bundle(bundles, monkeypatch, quant, precision, max_sequences):
    plans = build_plans(bundles(quant, "onnx", precision), monkeypatch, max_sequences=max_sequences)
    assert plans.keys() == {"target", "draft"}


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(families, monkeypatch, family):
    assert build_plans(families(family, "int8")[1], monkeypatch).keys() == {"target"}


@pytest.mark.parametrize(
    ("kind", "quant", "graphs"),
    [
        ("eagle3", "int8", {"draft"}),
        ("eagle", "int8", {"draft"}),
        ("medusa", "int8", {"stage_0", "stage_1", "stage_2"}),
        ("mlp", "int8", {"stage_0", "stage_1", "stage_2"}),
        ("dspark-speculators", "none", {"draft", "draft_context", "draft_markov"}),
        ("pard", "none", {"draft"}),
    ],
)
def test_each_kind_of_head(headed, monkeypatch, kind, quant, graphs):
    assert build_plans(headed(kind, quant), monkeypatch).keys() == {"target", *graphs}


@pytest.mark.parametrize(
    ("kind", "quant", "graphs"), [("mtp", "none", {"draft"}), ("assistant", "int8", {"draft_layers", "draft_logits"})]
)
def test_each_drafter_that_ships_with_a_model(shipping, monkeypatch, kind, quant, graphs):
    assert build_plans(shipping(kind, quant), monkeypatch).keys() == {"target", *graphs}


def test_an_encoder_and_its_cross_attention(t5_bundle, monkeypatch):
    assert build_plans(t5_bundle, monkeypatch).keys() >= {"target", "target_encoder", "target_cross"}


@pytest.mark.parametrize("family", ["whisper", "smolvlm"])
def test_an_encoder_of_sound_or_pictures(sensing, monkeypatch, family):
    assert build_plans(sensing(family), monkeypatch).keys() >= {"target", "target_encoder"}


@pytest.fixture(scope="module")
def real_plan(smollm_portable):
    with pytest.MonkeyPatch.context() as monkeypatch:
        return build_plans(smollm_portable, monkeypatch)["target"]


@pytest.mark.download
def test_all_buckets_of_a_real_model_share_its_weights(real_plan):
    plan, weights = real_plan
    pages = np.frombuffer(plan, np.uint8)[: plan.nbytes // 4096 * 4096].reshape(-1, 4096)
    not_source_code = sum(page.max() >= 128 or not page.all() for page in pages) * 4096
    assert 0.9 < not_source_code / weights <= 1.1


@pytest.mark.download
@pytest.mark.xfail(
    reason="tensorrt-rtx stores its kernels' source for each layer and profile: see docs/performance.md", strict=True
)
def test_the_whole_plan_is_within_a_tenth_of_the_weights(real_plan):
    assert real_plan[0].nbytes <= 1.1 * real_plan[1]
