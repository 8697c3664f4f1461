// Gate: multiplies a row by an activation of other columns, with an RMS norm of each group before or after.
#pragma once
#include "compute/norm.h"
#include "compute/tasks.h"

namespace foretree::FORETREE_SET {

FORETREE_INLINE Lanes opening(GateActivation activation, Lanes x) {
  return activation == GateActivation::kSigmoid ? sigmoid(x) : activation == GateActivation::kSilu ? silu(x) : gelu(x);
}

inline void gate_group(const Gate& op, size_t row, int first) {
  const float *from = op.input + row * op.size + first, *gates = op.gates + row * op.gates_stride;
  float* to = op.output + row * op.size + first;
  const auto normalise = [&] {
    const NormalisedRow values(from, op.group, Norm::kRms, op.epsilon);
    for (int i = 0; i < op.group; i += kLanes) {
      store_some(to + i, values.at(i) * load_some(op.gain + first + i, op.group - i), op.group - i);
    }
    from = to;
  };
  if (op.gain && op.norms_first) normalise();
  for (int i = 0; i < op.group; i += kLanes) {
    const Lanes gate = op.one_for_group ? splat(gates[first / op.group]) : load_some(gates + first + i, op.group - i);
    store_some(to + i, load_some(from + i, op.group - i) * opening(op.activation, gate), op.group - i);
  }
  from = to;
  if (op.gain && !op.norms_first) normalise();
}

inline void gate(const Gate& op, const Pool& pool) {
  for_each(pool, size_t(op.rows) * op.size >= 4096, op.rows, [&](int row) {
    for (int first = 0; first < op.size; first += op.group) gate_group(op, row, first);
  });
}

}  // namespace foretree::FORETREE_SET
