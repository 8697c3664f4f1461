// Embed: reads columns back out of a packed matrix, so that a tied head and embedding share their weights.
#pragma once
#include "compute/functions.h"
#include "kernels.h"

namespace foretree::FORETREE_SET {

inline float stored_weight(const Matrix& matrix, int token, int input) {
  const size_t at = size_t(token / kPanel) * matrix.inputs + input, column = token % kPanel;
  if (matrix.bits == 32) return static_cast<const float*>(matrix.values)[at * kPanel + column];
  const auto* bytes = static_cast<const int8_t*>(matrix.values);
  if (matrix.bits == 8) return bytes[(at / 4 * kPanel + column) * 4 + at % 4];
  return float((bytes[(at / 8 * kPanel + column) * 4 + at % 4] >> (at & 4) & 15) - 8);
}

template <int Count>
void embed_group(const Embed& op, int row, int first) {
  const Matrix& matrix = op.matrix;
  const int token = op.tokens[row];
  float stored[Count * kLanes];
  for (int i = 0; i < Count * kLanes; ++i) stored[i] = stored_weight(matrix, token, first + i);
  Lanes x[Count];
  for (int i = 0; i < Count; ++i) x[i] = load(stored + i * kLanes);
  if (matrix.bits != 32) {
    const uint16_t* halves = matrix.scales + (size_t(token / kPanel) * matrix.inputs + first) / matrix.group * kPanel;
    float scales[kLanes];
    store(scales, load(halves + (token & kLanes)));
    hadamard(x);
    for (int i = 0; i < Count; ++i) x[i] = x[i] * splat(scales[token % kLanes]);
  }
  for (int i = 0, at = first; i < Count && at < op.outputs; ++i, at += kLanes) {
    store_some(op.output + size_t(row) * op.outputs + at, x[i] * load(matrix.gain + at), op.outputs - at);
  }
}

inline void embed(const Embed& op) {
  for (int row = 0; row < op.rows; ++row) {
    for (int first = 0; first < op.outputs; first += op.matrix.group) {
      with_group(op.matrix.group, [&](auto count) { embed_group<count.value>(op, row, first); });
    }
  }
}

}  // namespace foretree::FORETREE_SET
