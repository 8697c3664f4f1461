"""What a graph requires of its reader, so that an earlier release refuses it by name."""

import onnx

from foretree.export.lowering.trace import Trace, attributes_of
from foretree.models.operators import DOMAIN
from foretree.runtime.bundle.manifest import ENCODER, EXPERTS, EXTENDED_ATTENTION, GATES, RECURRENT_STATE, SHARED_CACHE

BY_OPERATOR = {"Fold": RECURRENT_STATE, "Experts": EXPERTS, "SharedAttention": SHARED_CACHE, "Gate": GATES}
BY_OPERATOR |= {"FullAttention": ENCODER, "CrossAttention": ENCODER}
QUERY_SCALES = 11  # the place among Attention's inputs


def features_of(trace: Trace) -> set[str]:
    own = [node for node in trace.graph.node if node.domain == DOMAIN]
    features = {BY_OPERATOR[node.op_type] for node in own if node.op_type in BY_OPERATOR}
    return features | {EXTENDED_ATTENTION for node in own if node.op_type == "Attention" and _is_extended(node)}


def _is_extended(node: onnx.NodeProto) -> bool:
    return any(node.input[QUERY_SCALES : QUERY_SCALES + 1]) or bool(
        attributes_of(node).keys() & {"norms_values", "norms_all_heads"}
    )
