// The product of quantized inputs and weights on AMX. Its sums and roundings are those of int_product.h.
#pragma once
#include "compute/quantized_rows.h"
#include "compute/tasks.h"

namespace foretree::FORETREE_SET {

// Each names two tiles: the halves of a panel, or for inputs the runs of a group.
constexpr int kSums = 0, kInputs = 2, kEarlyWeights = 4, kLateWeights = 6;

// VNNI is faster with fewer rows, and a smaller group would not fill a tile.
constexpr bool multiplies(int rows, int group) { return rows > 12 && group >= kRowRun; }

// A thread holds the tiles only for a task, since other libraries shape them otherwise.
struct ProductUnit {
  explicit ProductUnit(int rows) {
    TileShapes shapes;
    for (int tile = 0; tile < 8; ++tile) shapes.rows[tile] = tile < kEarlyWeights ? lesser(rows, kTileHeight) : 16;
    configure_tiles(shapes);
  }
  ~ProductUnit() { release_tiles(); }
};

// A tile takes whole, signed bytes.
template <int Group>
FORETREE_INLINE void unpack_int4(Ints (*to)[2], const uint8_t* from) {
  using Bytes = int8_t __attribute__((vector_size(64)));
  FORETREE_UNROLL
  for (int i = 0; i < Group / 4; ++i) {
    const Ints both = read<Ints>(from + i * sizeof(Ints));
    to[i / 2 * 2][i % 2] = Ints(Bytes(both & 0x0f0f0f0f) - 8);
    to[i / 2 * 2 + 1][i % 2] = Ints(Bytes(both >> 4 & 0x0f0f0f0f) - 8);
  }
}

template <int Group>
FORETREE_INLINE void load_weights(const void* group) {
  constexpr int kStride = 4 * kPanel, kRun = kRowRun * kPanel;
  const auto* from = static_cast<const char*>(group);
  load_tile<kEarlyWeights>(from, kStride), load_tile<kEarlyWeights + 1>(from + 64, kStride);
  if constexpr (Group > kRowRun) {
    load_tile<kLateWeights>(from + kRun, kStride), load_tile<kLateWeights + 1>(from + kRun + 64, kStride);
  }
}

template <int Group>
FORETREE_INLINE void start_sums(const int8_t* inputs, int rows) {
  load_tile<kInputs>(inputs, kRowRun);
  if constexpr (Group > kRowRun) load_tile<kInputs + 1>(inputs + rows * kRowRun, kRowRun);
  zero_tile<kSums>(), dot_tiles<kSums, kInputs, kEarlyWeights>();
  if constexpr (Group > kRowRun) dot_tiles<kSums, kInputs + 1, kLateWeights>();
  zero_tile<kSums + 1>(), dot_tiles<kSums + 1, kInputs, kEarlyWeights + 1>();
  if constexpr (Group > kRowRun) dot_tiles<kSums + 1, kInputs + 1, kLateWeights + 1>();
}

// Sums that are stored and not yet scaled.
struct StoredSums {
  PanelRow* results;
  const Ints (*sums)[2];
  const GroupInfo* info;
  const uint16_t* scales;
  int rows;
  bool adds;  // to an earlier group's results

  FORETREE_INLINE void scale() const { adds ? scale<true>() : scale<false>(); }
  template <bool Adds>
  FORETREE_INLINE void scale() const {
    const Floats low = widen_halves(scales), high = widen_halves(scales + kWidth);
    _Pragma("GCC unroll 4") for (int r = 0; r < rows; ++r) {
      const Floats own = broadcast<Floats>(info[r].scale);
      Floats &left = register_of(results[r], 0), &right = register_of(results[r], 1);
      left = fused(to_floats(sums[r][0]), low * own, Adds ? left : Floats{});
      right = fused(to_floats(sums[r][1]), high * own, Adds ? right : Floats{});
    }
  }
};

// A group's weights stay in their tiles for all rows. The vector unit scales one tile's sums during the next's
// products.
template <int Bits, int Group>
__attribute__((noinline)) void amx_product(PanelRow* results, int rows, const QuantizedRows& tile, const Matrix& matrix,
                                           int panel, Prefetch ahead) {
  constexpr int kBytes = Group * kPanel * Bits / 8;
  const int groups = matrix.inputs / Group, height = lesser(rows, kTileHeight);
  const int lines = ahead.stride ? divide_up(kBytes / 64, divide_up(rows, kTileHeight)) : 0;
  const uint8_t* weights = static_cast<const uint8_t*>(matrix.values) + size_t(panel) * groups * kBytes;
  const uint16_t* scales = matrix.scales + size_t(panel) * groups * kPanel;
  Ints unpacked[2][Group / 4][2], sums[kTileHeight][2];
  StoredSums stored = {results, sums, nullptr, scales, 0, false};
  if constexpr (Bits == 4) unpack_int4<Group>(unpacked[0], weights);
  for (int group = 0; group < groups; ++group, weights += kBytes, scales += kPanel) {
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(scales) + 1024));
    load_weights<Group>(Bits == 4 ? static_cast<const void*>(unpacked[group % 2]) : weights);
    for (int row = 0; row < rows; row += kTileHeight) {
      const int first = lesser(row, rows - height);  // the last tile overlaps the one before
      start_sums<Group>(tile.values + group * Group * rows + first * kRowRun, rows);
      for (int line = 0; line < lines; ++line) ahead.next();
      if (Bits == 4 && row == 0 && group + 1 < groups) unpack_int4<Group>(unpacked[1 - group % 2], weights + kBytes);
      stored.scale();
      store_tile<kSums>(&sums[0][0], sizeof sums[0]), store_tile<kSums + 1>(&sums[0][1], sizeof sums[0]);
      stored = {results + row, sums + (row - first), tile.groups + group * rows + row,
                scales,        first + height - row, group > 0};
    }
  }
  stored.scale();
}

template <int Bits>
FORETREE_INLINE void multiply(PanelRow* results, int rows, const QuantizedRows& tile, const Matrix& matrix, int panel,
                              Prefetch ahead) {
  if (matrix.group == kMaxGroup) return amx_product<Bits, kMaxGroup>(results, rows, tile, matrix, panel, ahead);
  amx_product<Bits, kRowRun>(results, rows, tile, matrix, panel, ahead);
}

}  // namespace foretree::FORETREE_SET
