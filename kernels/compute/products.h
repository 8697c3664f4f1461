// The two register-tiled matrix products. Each makes a few rows of 32 columns.
#pragma once
#include "compute/tasks.h"
#include "simd/lanes.h"

namespace foretree::FORETREE_SET {

using PanelRow = Lanes[2];

// sums[r] += left[r][i] * right[i], for i in order. `right` has 32 columns of fp16 or fp32.
template <int Rows, class Element>
FORETREE_INLINE void float_product(PanelRow* sums, const float* left, size_t stride, const Element* right, int count,
                                   Prefetch ahead) {
  Lanes low[Rows], high[Rows];
  FORETREE_UNROLL
  for (int r = 0; r < Rows; ++r) low[r] = sums[r][0], high[r] = sums[r][1];
  for (int i = 0; i < count; ++i, right += kPanel) {
    for (size_t line = 0; line < sizeof(Element) / 2; ++line) ahead.next();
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

constexpr int kSlice = 32;  // inputs of one row that are stored together

struct GroupInfo {
  float scale;
  int32_t offset;  // cancels the constant in the unsigned weights
};

// A few rows of quantized inputs.
struct QuantizedRows {
  int8_t* values;     // [slice][row][kSlice]
  GroupInfo* groups;  // [group][row]
};

// Adds one slice of inputs to the sums of Rows by Registers.
template <int Bits, int Rows, int Registers>
FORETREE_INLINE void add_slice(Ints (&sums)[Rows][Registers], const uint8_t* weights, const int8_t* inputs,
                               Prefetch& ahead) {
  constexpr int kStep = 32 / Bits;  // inputs in four bytes of a column
  FORETREE_UNROLL
  for (int step = 0; step < kSlice / kStep; ++step) {
    ahead.next();
    if constexpr (Registers * kWidth == kPanel) ahead.next();
    FORETREE_UNROLL
    for (int half = 0; half < kStep / 4; ++half) {
      Ints columns[Registers];
      FORETREE_UNROLL
      for (int c = 0; c < Registers; ++c) {
        columns[c] = read<Ints>(weights + (step * kPanel + c * kWidth) * 4);
        if constexpr (Bits == 4) columns[c] = columns[c] >> (4 * half) & 0x0f0f0f0f;
      }
      FORETREE_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Ints four = broadcast<Ints>(read<int32_t>(inputs + r * kSlice + step * kStep + half * 4));
        FORETREE_UNROLL
        for (int c = 0; c < Registers; ++c) {
          sums[r][c] = Bits == 4 ? dot_int4(sums[r][c], columns[c], four) : dot_int8(sums[r][c], columns[c], four);
        }
      }
    }
  }
}

// How often int_product calls Prefetch::next for each cache line of weights.
constexpr int prefetches_per_line(int rows) { return greater(1, kLanes / (int_registers(rows) * kWidth)); }

// Exact integer sums within each group, then one FMA for each group, in order.
template <int Bits, int Rows>
__attribute__((noinline)) void int_product(PanelRow* __restrict results, const QuantizedRows& rows,
                                           const Matrix& matrix, int panel, Prefetch ahead) {
  constexpr int kRegisters = int_registers(Rows);
  constexpr int kSliceBytes = kSlice * kPanel * Bits / 8;
  const int groups = matrix.inputs / matrix.group, slices = matrix.group / kSlice;
  for (int first = 0; first < kPanel / kWidth; first += kRegisters) {
    const uint8_t* weights =
        static_cast<const uint8_t*>(matrix.values) + size_t(panel) * groups * slices * kSliceBytes + first * kWidth * 4;
    const uint16_t* scales = matrix.scales + size_t(panel) * groups * kPanel + first * kWidth;
    const int8_t* inputs = rows.values;
    const GroupInfo* info = rows.groups;
    for (int group = 0; group < groups; ++group, scales += kPanel, info += Rows) {
      __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(scales) + 1024));
      Ints sums[Rows][kRegisters];
      FORETREE_UNROLL
      for (int r = 0; r < Rows; ++r) {
        FORETREE_UNROLL
        for (int c = 0; c < kRegisters; ++c) sums[r][c] = broadcast<Ints>(info[r].offset);
      }
      int slice = 0;
      do {
        if constexpr (Bits == 4 && kShortSums) {
          Ints shorts[Rows][kRegisters] = {};
          add_slice<Bits>(shorts, weights, inputs, ahead);
          FORETREE_UNROLL
          for (int r = 0; r < Rows; ++r) {
            FORETREE_UNROLL
            for (int c = 0; c < kRegisters; ++c) sums[r][c] += widen_sums(shorts[r][c]);
          }
        } else {
          add_slice<Bits>(sums, weights, inputs, ahead);
        }
        weights += kSliceBytes, inputs += Rows * kSlice;
      } while (++slice < slices);
      FORETREE_UNROLL
      for (int c = 0; c < kRegisters; ++c) {
        const Floats scale = widen_halves(scales + c * kWidth);
        FORETREE_UNROLL
        for (int r = 0; r < Rows; ++r) {
          Floats& result = results[r][(first + c) / kParts].part[(first + c) % kParts];
          result = fused(to_floats(sums[r][c]), scale * info[r].scale, result);
        }
      }
    }
  }
}

}  // namespace foretree::FORETREE_SET
