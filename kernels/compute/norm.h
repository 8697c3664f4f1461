// Norms of one row, and the operator that adds a normalised row to the residual stream.
#pragma once
#include "compute/functions.h"
#include "kernels.h"

namespace foretree::FORETREE_SET {

// Zero past its end.
class NormalisedRow {
 public:
  NormalisedRow(const float* values, int count, Norm norm, float epsilon) : values_(values), count_(count) {
    if (norm == Norm::kNone) return;
    Lanes sum = splat(0), squares = splat(0);
    if (norm == Norm::kLayer) {
      for (int i = 0; i < count_; i += kLanes) sum = sum + centred(i);
      mean_ = sum_of(sum) / float(count_);
    }
    for (int i = 0; i < count_; i += kLanes) squares = fma(centred(i), centred(i), squares);
    factor_ = 1 / __builtin_sqrtf(sum_of(squares) / float(count_) + epsilon);
  }
  FORETREE_INLINE Lanes at(int i) const { return centred(i) * splat(factor_); }

 private:
  FORETREE_INLINE Lanes centred(int i) const {
    return load_some(values_ + lesser(i, count_), count_ - i, mean_) - splat(mean_);
  }
  const float* values_;
  int count_;
  float mean_ = 0, factor_ = 1;
};

inline void add_norm(const AddNorm& op) {
  for (size_t row = 0; row < size_t(op.rows); ++row) {
    const NormalisedRow input(op.input + row * op.size, op.size, op.norm, op.epsilon);
    const size_t residual = (op.picks ? op.picks[row] : row) * op.size;
    for (int i = 0; i < op.size; i += kLanes) {
      const int count = op.size - i;
      Lanes value = op.gain ? input.at(i) * load_some(op.gain + i, count) : input.at(i);
      if (op.shift) value = value + load_some(op.shift + i, count);
      if (op.gelu) value = exact_gelu(value);
      if (op.residual) value = value + load_some(op.residual + residual + i, count);
      store_some(op.output + row * op.size + i, value * splat(op.scale), count);
    }
  }
}

}  // namespace foretree::FORETREE_SET
