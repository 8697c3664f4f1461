// The register-tiled product of floats. It makes a few rows of 32 columns.
#pragma once
#include "compute/tasks.h"
#include "simd/lanes.h"

namespace foretree::FORETREE_SET {

// sums[r] += left[r][i] * right[i], for i in order. `right` has 32 columns of int8, fp16 or fp32.
template <int Rows, class Element>
FORETREE_INLINE void float_product(PanelRow* sums, const float* left, size_t stride, const Element* right, int count,
                                   Prefetch ahead) {
  Lanes low[Rows], high[Rows];
  FORETREE_UNROLL
  for (int r = 0; r < Rows; ++r) low[r] = sums[r][0], high[r] = sums[r][1];
  for (int i = 0; i < count; ++i, right += kPanel) {
    for (size_t line = 0; line < (sizeof(Element) + 1) / 2; ++line) ahead.next();
    const Lanes right_low = load(right), right_high = load(right + kLanes);
    FORETREE_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Lanes factor = splat(left[r * stride + i]);
      low[r] = fma(factor, right_low, low[r]);
      high[r] = fma(factor, right_high, high[r]);
    }
  }
  FORETREE_UNROLL
  for (int r = 0; r < Rows; ++r) sums[r][0] = low[r], sums[r][1] = high[r];
}

}  // namespace foretree::FORETREE_SET
