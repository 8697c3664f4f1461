// Arm's int8 matrix products, which take rows in pairs. simd/lanes.h lists what an instruction set provides.
#pragma once
#include "simd/sdot.h"

#define FORETREE_PAIRED_ROWS

namespace foretree::FORETREE_SET {

constexpr int kRowRun = 8;  // so that one load takes eight inputs of two rows

// `early` and `late` are eight weights of four columns. `left` gets two columns of both rows, and `right` the others.
inline void dot_two_rows(Ints& left, Ints& right, Ints early, Ints late, Ints inputs) {
  const auto first = (int8x16_t)vzip1q_s32((int32x4_t)early, (int32x4_t)late);
  const auto second = (int8x16_t)vzip2q_s32((int32x4_t)early, (int32x4_t)late);
  left = (Ints)vmmlaq_s32((int32x4_t)left, (int8x16_t)inputs, first);
  right = (Ints)vmmlaq_s32((int32x4_t)right, (int8x16_t)inputs, second);
}

// Turns the sums of two rows into `left` and `right`, or back.
inline void transpose_pair(Ints& first, Ints& second) {
  const auto a = (int64x2_t)first, b = (int64x2_t)second;
  first = (Ints)vzip1q_s64(a, b), second = (Ints)vzip2q_s64(a, b);
}

}  // namespace foretree::FORETREE_SET
