// The dot products of Arm's dot-product extension.
#pragma once
#include "simd/arm.h"

namespace foretree::FORETREE_SET {

constexpr int int_rows(int /*bits*/) { return 8; }
constexpr bool rotates(int /*bits*/, int /*rows*/) { return false; }
constexpr int int_registers(int /*bits*/, int rows) { return rows == 1 ? 8 : rows <= 4 ? 4 : 2; }

constexpr bool kShortSums = false;
constexpr int weight_offset(int bits) { return bits == 4 ? 8 : 0; }
using Int4Sums = Ints;

inline Ints dot_int8(Ints sum, Ints weights, Ints inputs) {
  return (Ints)vdotq_s32((int32x4_t)sum, (int8x16_t)weights, (int8x16_t)inputs);
}
inline Ints dot_int4(Ints sum, Ints weights, Ints inputs) { return dot_int8(sum, weights, inputs); }
inline Ints widen_sums(Ints sum) { return sum; }

}  // namespace foretree::FORETREE_SET
