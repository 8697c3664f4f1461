// Arm NEON with no dot product, as in a Raspberry Pi 4. simd/lanes.h lists what an instruction set provides.
#pragma once
#include "simd/arm.h"

namespace foretree::FORETREE_SET {

constexpr int kRowRun = 32;
constexpr int int_rows(int /*bits*/) { return 4; }
constexpr bool rotates(int /*bits*/, int /*rows*/) { return false; }
constexpr int int_registers(int /*bits*/, int rows) { return rows <= 2 ? 4 : 2; }

constexpr bool kShortSums = false;
constexpr int weight_offset(int /*bits*/) { return 0; }

// A lane gathers one product for each four inputs: in a group, 32 of at most 8 * 127, which fit.
struct Int4Sums {
  int16x8_t low, high;
};

inline Int4Sums dot_int4(Int4Sums sum, Ints weights, Ints inputs) {
  const int8x16_t levels = vsubq_s8((int8x16_t)weights, vdupq_n_s8(8));
  return {vmlal_s8(sum.low, vget_low_s8(levels), vget_low_s8((int8x16_t)inputs)),
          vmlal_high_s8(sum.high, levels, (int8x16_t)inputs)};
}
inline Ints widen_sums(Int4Sums sum) { return (Ints)vpaddq_s32(vpaddlq_s16(sum.low), vpaddlq_s16(sum.high)); }
inline Ints dot_int8(Ints sum, Ints weights, Ints inputs) {
  const int16x8_t low = vmull_s8(vget_low_s8((int8x16_t)weights), vget_low_s8((int8x16_t)inputs));
  return (Ints)vpadalq_s16((int32x4_t)sum, vpaddq_s16(low, vmull_high_s8((int8x16_t)weights, (int8x16_t)inputs)));
}

}  // namespace foretree::FORETREE_SET
