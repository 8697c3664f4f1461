// The register-tiled product of quantized inputs and weights. It makes a few rows of 32 columns.
#pragma once
#include <type_traits>

#include "compute/quantized_rows.h"
#include "compute/tasks.h"

namespace foretree::FORETREE_SET {

constexpr int kSlice = 32;  // inputs in one turn of the inner loop

// Of four columns' worth of bytes at each of Registers: the weights of inputs `input` to `input` + 3.
template <int Bits, int Registers>
FORETREE_INLINE void load_weights(Ints (&columns)[Registers], const uint8_t* weights, int input) {
  FORETREE_UNROLL
  for (int c = 0; c < Registers; ++c) {
    columns[c] = read<Ints>(weights + (input / (32 / Bits) * kPanel + c * kWidth) * 4);
    if constexpr (Bits == 4) columns[c] = columns[c] >> (input & 4) & 0x0f0f0f0f;
  }
}

// Asks for one cache line for each line's worth of weights that a tile reads.
template <int Bits, int Registers>
FORETREE_INLINE void keep_ahead(Prefetch& ahead, int input) {
  constexpr int kBytes = Registers * kWidth * Bits / 2;  // for four inputs
  if (input / 4 * kBytes % 64 == 0) ahead.next();
  if constexpr (kBytes > 64) ahead.next();
}

// Adds four inputs to the sums of the rows from `first`.
template <int Bits, class Sums, int Rows, int Registers, class Inputs>
FORETREE_INLINE void add_four(Sums (&sums)[Rows][Registers], const Ints (&columns)[Registers], const Inputs& inputs,
                              int input, int first = 0) {
  FORETREE_UNROLL
  for (int r = first; r < Rows; ++r) {
    const Ints four = inputs.four(input, r);
    FORETREE_UNROLL
    for (int c = 0; c < Registers; ++c) {
      if constexpr (Bits == 4) {
        sums[r][c] = dot_int4(sums[r][c], columns[c], four);
      } else {
        sums[r][c] = dot_int8(sums[r][c], columns[c], four);
      }
    }
  }
}

#ifdef FORETREE_PAIRED_ROWS
template <int Rows, int Registers>
FORETREE_INLINE void transpose_pairs(Ints (&sums)[Rows][Registers]) {
  FORETREE_UNROLL
  for (int r = 0; r + 1 < Rows; r += 2) {
    FORETREE_UNROLL
    for (int c = 0; c < Registers; ++c) transpose_pair(sums[r][c], sums[r + 1][c]);
  }
}

template <int Bits, int Rows, int Registers, class Inputs>
FORETREE_INLINE void add_slices(Ints (&sums)[Rows][Registers], const uint8_t* weights, Inputs inputs, int slices,
                                Prefetch& ahead) {
  transpose_pairs(sums);
  // Eight inputs at a time: unrolled further, GCC hoists the loads and spills them.
  _Pragma("GCC unroll 1") for (int left = slices * kSlice; left; left -= 8, weights += kPanel * Bits, inputs.skip(8)) {
    Ints early[Registers], late[Registers];
    keep_ahead<Bits, Registers>(ahead, 0), keep_ahead<Bits, Registers>(ahead, 4);
    load_weights<Bits>(early, weights, 0), load_weights<Bits>(late, weights, 4);
    FORETREE_UNROLL
    for (int r = 0; r + 1 < Rows; r += 2) {
      const Ints pair = read<Ints>(inputs.values + place_of(0, r, Rows));
      FORETREE_UNROLL
      for (int c = 0; c < Registers; ++c) dot_two_rows(sums[r][c], sums[r + 1][c], early[c], late[c], pair);
    }
    add_four<Bits>(sums, early, inputs, 0, Rows / 2 * 2), add_four<Bits>(sums, late, inputs, 4, Rows / 2 * 2);
  }
  transpose_pairs(sums);
}
#else
template <int Bits, class Sums, int Rows, int Registers, class Inputs>
FORETREE_INLINE void add_slices(Sums (&sums)[Rows][Registers], const uint8_t* weights, Inputs inputs, int slices,
                                Prefetch& ahead) {
  do {
    FORETREE_UNROLL
    for (int input = 0; input < kSlice; input += 4) {
      Ints columns[Registers];
      keep_ahead<Bits, Registers>(ahead, input);
      load_weights<Bits>(columns, weights, input);
      add_four<Bits>(sums, columns, inputs, input);
    }
    weights += kSlice * kPanel * Bits / 8, inputs.skip(kSlice);
  } while (--slices);
}
#endif

// The exact sums of some slices, starting from one of the offsets.
template <int Bits, int Rows, int Registers, class Inputs>
FORETREE_INLINE void sum_slices(Ints (&totals)[Rows][Registers], const uint8_t* weights, const Inputs& inputs,
                                Field offset, int slices, Prefetch& ahead) {
  std::conditional_t<Bits == 4, Int4Sums, Ints> sums[Rows][Registers] = {};
  if constexpr (weight_offset(Bits) != 0) {
    FORETREE_UNROLL
    for (int r = 0; r < Rows; ++r) {
      FORETREE_UNROLL
      for (int c = 0; c < Registers; ++c) sums[r][c] = inputs.field(offset, r);
    }
  }
  add_slices<Bits>(sums, weights, inputs, slices, ahead);
  FORETREE_UNROLL
  for (int r = 0; r < Rows; ++r) {
    FORETREE_UNROLL
    for (int c = 0; c < Registers; ++c) {
      if constexpr (Bits == 4) {
        totals[r][c] = widen_sums(sums[r][c]);
      } else {
        totals[r][c] = sums[r][c];
      }
    }
  }
}

// The one rounding of a group: results += sums * weights' scale * inputs' scale.
template <int Rows, int Registers, class Inputs>
FORETREE_INLINE void add_scaled(PanelRow* __restrict results, int first, const Ints (&sums)[Rows][Registers],
                                const uint16_t* scales, const Inputs& inputs) {
  FORETREE_UNROLL
  for (int c = 0; c < Registers; ++c) {
    const Floats scale = widen_halves(scales + (first + c) * kWidth);
    FORETREE_UNROLL
    for (int r = 0; r < Rows; ++r) {
      Floats& result = register_of(results[r], first + c);
      result = fused(to_floats(sums[r][c]), scale * bits_as<Floats>(inputs.field(kScale, r)), result);
    }
  }
}

// For the rare group whose short sums may not fit.
template <int Rows, int Registers, class Inputs>
__attribute__((noinline)) void add_by_halves(PanelRow* __restrict results, int first, const uint8_t* weights,
                                             const uint16_t* scales, Inputs inputs, Prefetch ahead) {
  Ints sums[2][Rows][Registers];
  _Pragma("GCC unroll 1") for (int half = 0; half < 2; ++half, inputs.skip(kMaxGroup / 2)) {
    sum_slices<4>(sums[half], weights + half * kMaxGroup * kPanel / 4, inputs, Field(kEarlyOffset + half),
                  kMaxGroup / 2 / kSlice, ahead);
  }
  for (int r = 0; r < Rows; ++r) {
    for (int c = 0; c < Registers; ++c) sums[0][r][c] += sums[1][r][c];
  }
  add_scaled(results, first, sums[0], scales, inputs);
}

// Exact integer sums within each group, then one FMA for each group, in order.
template <int Bits, int Rows>
__attribute__((noinline)) void int_product(PanelRow* __restrict results, const QuantizedRows& tile,
                                           const Matrix& matrix, int panel, Prefetch ahead) {
  using Inputs = std::conditional_t<rotates(Bits, Rows), RotatedInputs<Rows>, BroadcastInputs<Rows>>;
  constexpr int kRegisters = int_registers(Bits, Rows);
  const int size = matrix.group, groups = matrix.inputs / size, group_bytes = size * kPanel * Bits / 8;
  const uint8_t* weights = static_cast<const uint8_t*>(matrix.values) + size_t(panel) * groups * group_bytes;
  const uint16_t* scales = matrix.scales + size_t(panel) * groups * kPanel;
  for (int group = 0; group < groups; ++group, weights += group_bytes, scales += kPanel) {
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(scales) + 1024));
    const Inputs inputs(tile, group, size);
    _Pragma("GCC unroll 1") for (int first = 0; first < kPanel / kWidth; first += kRegisters) {
      if constexpr (Bits == 4 && kShortSums) {
        if (__builtin_expect(tile.groups[group * Rows].may_overflow, false)) {
          add_by_halves<Rows, kRegisters>(results, first, weights + first * kWidth * 4, scales, inputs, ahead);
          ahead.address += ahead.stride * (kMaxGroup * kRegisters * kWidth / 128);
          continue;
        }
      }
      Ints sums[Rows][kRegisters];
      sum_slices<Bits>(sums, weights + first * kWidth * 4, inputs, kOffset, size / kSlice, ahead);
      add_scaled(results, first, sums, scales, inputs);
    }
  }
  if constexpr (rotates(Bits, Rows)) {
    for (int c = 0; c < kPanel / kWidth; ++c) {
      Floats column[Rows];
      FORETREE_UNROLL
      for (int r = 0; r < Rows; ++r) column[r] = register_of(results[r], c);
      unrotate(column);
      FORETREE_UNROLL
      for (int r = 0; r < Rows; ++r) register_of(results[r], c) = column[r];
    }
  }
}

template <int Bits>
FORETREE_INLINE void multiply(PanelRow* results, int rows, const QuantizedRows& tile, const Matrix& matrix, int panel,
                              Prefetch ahead) {
  with_constant<int_rows(Bits)>(rows, [&](auto count) {
    clear_rows<count.value>(results);
    int_product<Bits, count.value>(results, tile, matrix, panel, ahead);
  });
}

constexpr bool multiplies(int /*rows*/, int /*group*/) { return true; }
struct ProductUnit {
  explicit ProductUnit(int /*rows*/) {}
};

}  // namespace foretree::FORETREE_SET
