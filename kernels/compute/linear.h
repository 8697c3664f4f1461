// Linear: norm, input quantization, matrix product, bias, activation and residual, in one operator.
#pragma once
#include "compute/float_product.h"
#include "compute/norm.h"
#include "compute/product.h"

namespace foretree::FORETREE_SET {

constexpr size_t kTaskBytes = 20 << 10;  // of weights, at least
constexpr size_t kPrefetchBytes = 4096;
// Rows that one thread takes through all panels, if there are many.
constexpr int kBlockRows = greater(96, int_rows(8)), kLeastBlockRows = kBlockRows / 2;

inline size_t source_row(const Linear& op, int row) { return op.picks ? op.picks[row] : row; }

// One input row, normalised, multiplied by the gain and shifted.
class InputRow {
 public:
  InputRow(const Linear& op, int row)
      : row_(op.input + source_row(op, row) * op.inputs, op.inputs, op.norm, op.epsilon),
        gain_(op.matrix.gain),
        shift_(op.shift) {}
  FORETREE_INLINE Lanes at(int i) const {
    const Lanes value = row_.at(i) * load(gain_ + i);
    return shift_ ? value + load(shift_ + i) : value;
  }

 private:
  NormalisedRow row_;
  const float *gain_, *shift_;
};

// Panels run down too many rows for the CPU to foresee where they write.
FORETREE_INLINE void fetch_next_outputs(const Linear& op, int panel, size_t row) {
  const int columns = is_gated(op.activation) ? kLanes : kPanel;
  for (int column = (panel + 1) * columns; column < lesser((panel + 2) * columns, op.outputs); column += kLanes) {
    __builtin_prefetch(op.output + row * op.outputs + column, 0, 2);
    if (op.residual) __builtin_prefetch(op.residual + source_row(op, row) * op.outputs + column, 0, 2);
  }
}

inline void write_outputs(const Linear& op, int panel, int first_row, int rows, const PanelRow* results) {
  for (int r = 0; r < rows; ++r) {
    if (op.rows >= kLeastBlockRows) fetch_next_outputs(op, panel, first_row + r);
    Lanes low = results[r][0], high = results[r][1];
    if (op.bias) low = low + load(op.bias + panel * kPanel), high = high + load(op.bias + panel * kPanel + kLanes);
    const auto write = [&](int column, Lanes value) {
      const int count = op.outputs - column;
      if (count <= 0) return;
      if (op.residual)
        value = value + load_some(op.residual + source_row(op, first_row + r) * op.outputs + column, count);
      store_some(op.output + size_t(first_row + r) * op.outputs + column, value, count);
    };
    if (is_gated(op.activation)) {
      write(panel * kLanes, (op.activation == Activation::kSwiGlu ? silu(low) : gelu(low)) * high);
    } else {
      if (op.activation == Activation::kGelu) low = gelu(low), high = gelu(high);
      if (op.activation == Activation::kSilu) low = silu(low), high = silu(high);
      if (op.activation == Activation::kExactGelu) low = exact_gelu(low), high = exact_gelu(high);
      if (op.activation == Activation::kRelu) low = max(splat(0), low), high = max(splat(0), high);
      if (op.activation == Activation::kSoftCap) low = soft_cap(low, op.cap), high = soft_cap(high, op.cap);
      write(panel * kPanel, low);
      write(panel * kPanel + kLanes, high);
    }
  }
}

inline void skip_panel(const Linear& op, int panel) {
  for (size_t row = 0; row < size_t(op.rows); ++row) {
    for (int column = panel * kPanel; column < lesser((panel + 1) * kPanel, op.outputs); column += kLanes) {
      store_some(op.output + row * op.outputs + column, splat(-kInfinity), op.outputs - column);
    }
  }
}

// Calls product(results, rows, tile, first row, panel, prefetch) for every panel and every tile of rows.
template <int MostRows, class Product>
void for_each_tile(const Linear& op, const Pool& pool, Product product) {
  const Matrix& matrix = op.matrix;
  const size_t panel_bytes = size_t(matrix.inputs) * kPanel * matrix.bits / 8;
  const Pieces tiles(op.rows, MostRows), tasks(matrix.panels, int(greater<size_t>(1, kTaskBytes / panel_bytes)));
  for_each(pool, true, tasks.pieces, [&](int task) {
    const ProductUnit unit(op.rows);
    for (int panel = tasks.start(task); panel < tasks.start(task + 1); ++panel) {
      if (op.wanted && !op.wanted[panel]) {
        skip_panel(op, panel);
        continue;
      }
      const uintptr_t weights = reinterpret_cast<uintptr_t>(matrix.values) + panel * panel_bytes;
      for (int tile = 0; tile < tiles.pieces; ++tile) {
        const int first = tiles.start(tile), rows = tiles.size(tile);
        // A panel that is read several times stays in cache, so each reading fetches a share of the next one.
        const size_t distance = tiles.pieces == 1 ? kPrefetchBytes : panel_bytes + panel_bytes * tile / tiles.pieces;
        const Prefetch ahead = {weights + distance, uintptr_t(divide_up(64, tiles.pieces))};
        PanelRow results[MostRows];
        product(results, rows, tile, first, panel, ahead);
        write_outputs(op, panel, first, rows, results);
      }
    }
  });
}

inline bool has_many_inputs(const Linear& op) { return size_t(op.rows) * op.inputs >= 12288; }

// Quantizes some groups of a tile. Its first row then says whether any row may overflow.
template <int Bits>
void quantize_tile(const Linear& op, QuantizedRows tile, int first_row, int rows, int first_group, int end_group) {
  for (int row = 0; row < rows; ++row) {
    with_group(op.matrix.group, [&](auto count) {
      quantize_row<count.value>(InputRow(op, first_row + row), Bits, tile, row, rows, first_group, end_group);
    });
  }
  for (int group = first_group; group < end_group; ++group) {
    GroupInfo* info = tile.groups + group * rows;
    for (int row = 1; kShortSums && row < rows; ++row) info->may_overflow |= info[row].may_overflow;
    arrange_group<Bits>(tile, rows, group, op.matrix.group);
  }
}

template <int Bits>
void int_linear(const Linear& op, const Pool& pool) {
  const Matrix& matrix = op.matrix;
  const Pieces tiles(op.rows, int_rows(Bits));
  const size_t groups = matrix.inputs / matrix.group, value_bytes = size_t(op.rows) * matrix.inputs;
  const size_t lines = rotates(Bits, int_rows(Bits)) ? groups * rotated_lines(matrix.group) : 0;
  auto* rotated =
      static_cast<RotatedWords*>(scratch(Scratch::kShared, tiles.pieces * lines * sizeof(RotatedWords) + value_bytes +
                                                               op.rows * groups * sizeof(GroupInfo)));
  auto* values = reinterpret_cast<int8_t*>(rotated + tiles.pieces * lines);
  const auto tile_at = [&](int tile, size_t row) {
    return QuantizedRows{values + row * matrix.inputs,
                         reinterpret_cast<GroupInfo*>(values + value_bytes) + row * groups, rotated + tile * lines};
  };
  // The rows of a tile share cache lines, so a few tiles are divided by groups.
  const int wanted = has_many_inputs(op) ? divide_up(pool.threads, tiles.pieces) : 1;
  const Pieces parts(int(groups), divide_up(int(groups), wanted));
  for_each(pool, has_many_inputs(op), tiles.pieces * parts.pieces, [&](int task) {
    const int tile = task / parts.pieces, part = task % parts.pieces, first = tiles.start(tile);
    quantize_tile<Bits>(op, tile_at(tile, first), first, tiles.size(tile), parts.start(part), parts.start(part + 1));
  });
  for_each_tile<int_rows(Bits)>(op, pool,
                                [&](PanelRow* results, int rows, int tile, int first, int panel, Prefetch ahead) {
                                  multiply<Bits>(results, rows, tile_at(tile, first), matrix, panel, ahead);
                                });
}

inline void float_linear(const Linear& op, const Pool& pool) {
  const int inputs = op.matrix.inputs;
  const size_t stride = inputs + kLanes;  // rows a power of two apart would share cache sets
  auto* values = static_cast<float*>(scratch(Scratch::kShared, op.rows * stride * sizeof(float)));
  for_each(pool, has_many_inputs(op), op.rows, [&](int row) {
    const InputRow input(op, row);
    for (int i = 0; i < inputs; i += kLanes) store(values + row * stride + i, input.at(i));
  });
  for_each_tile<kFloatRows>(op, pool, [&](PanelRow* results, int rows, int, int first, int panel, Prefetch ahead) {
    const float* weights = static_cast<const float*>(op.matrix.values) + size_t(panel) * inputs * kPanel;
    with_constant<kFloatRows>(rows, [&](auto count) {
      clear_rows<count.value>(results);
      float_product<count.value>(results, values + first * stride, stride, weights, inputs, ahead);
    });
  });
}

// An encoder's rows do not fit a core's cache. Those of a block do, and no other thread needs them.
inline void for_each_block(const Linear& op, const Pool& pool, void (*linear)(const Linear&, const Pool&)) {
  constexpr int kUnit = int_rows(8) % 16 ? 12 : 16;  // rows: whole tiles
  const int units = divide_up(op.rows, kUnit);
  const int blocks = divide_up(op.rows, kBlockRows * pool.threads) * pool.threads;
  for_each(pool, true, blocks, [&](int block) {
    const size_t first = int64_t(units) * block / blocks * kUnit, end = int64_t(units) * (block + 1) / blocks * kUnit;
    Linear own = op;
    own.rows = int(lesser<size_t>(end, op.rows) - first);
    own.input += first * op.inputs, own.output += first * op.outputs;
    if (op.residual) own.residual += first * op.outputs;
    linear(own, kAlone);
  });
}

template <void (*OtherLinear)(const Linear&, const Pool&)>
void linear(const Linear& op, const Pool& pool) {
  if (op.rows == 0) return;
  if (!multiplies(op.rows, op.matrix.group)) return OtherLinear(op, pool);
  if (op.rows > 2 * kBlockRows && op.rows >= kLeastBlockRows * pool.threads && !op.picks) {
    return for_each_block(op, pool, linear<OtherLinear>);
  }
  if (op.matrix.bits == 4) return int_linear<4>(op, pool);
  if (op.matrix.bits == 8) return int_linear<8>(op, pool);
  OtherLinear(op, pool);
}

}  // namespace foretree::FORETREE_SET
