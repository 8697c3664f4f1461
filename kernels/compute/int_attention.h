// An encoder's attention at int8: both of its products are those of a Linear, with keys and values for weights.
//
// Keys and values lose their means first. That of the keys cancels in the softmax. That of the values is added
// back, so a weight that rounds to 0 still counts, as if for the mean value.
#pragma once
#include "compute/cache.h"
#include "compute/product.h"

namespace foretree::FORETREE_SET {

constexpr int kKeyGroup = kMaxGroup;                // keys whose weights share a scale
constexpr int kTileRows = lesser(int_rows(8), 32);  // more scores would not fit the nearest cache

// Hands out aligned parts of some memory. Over none, it measures them.
struct Arena {
  uintptr_t next = 0;
  template <class T>
  T* take(size_t count) {
    T* part = reinterpret_cast<T*>(next);
    next += (count * sizeof(T) + 63) / 64 * 64;
    return part;
  }
};

// 127 * 2^x for x up to 0, to four digits.
FORETREE_INLINE Lanes weight_level(Lanes argument) {
  const Lanes x = max(argument, splat(-40)), shifted = x + splat(kRounder), rest = x - (shifted - splat(kRounder));
  Lanes series = splat(127 * 0.0551716f);
  for (float term : {0.2426111f, 0.6932610f, 0.9999281f}) series = fma(series, rest, splat(127 * term));
  return map(
      [](Floats mantissa, Floats exponent) {
        return bits_as<Floats>(bits_as<Words>(mantissa) + (bits_as<Words>(exponent) << 23));
      },
      series, shifted);
}

constexpr int padded_head(int size) { return divide_up(size, kPanel) * kPanel; }

class IntHead {
 public:
  IntHead(const FullAttention& op, int head, Arena& memory)
      : op_(op),
        head_(head),
        size_(padded_head(op.head_size)),
        group_(hadamard_group(size_)),
        key_groups_(divide_up(op.rows, kKeyGroup)),
        slots_(key_groups_ * kKeyGroup),
        keys_(memory.take<int8_t>(size_t(slots_) * size_)),
        values_(memory.take<int8_t>(size_t(slots_) * size_)),
        key_scales_(memory.take<uint16_t>(size_t(slots_) * size_ / group_)),
        value_scales_(memory.take<uint16_t>(size_t(key_groups_) * size_)),
        mean_value_(memory.take<float>(size_)) {}

  void pack_keys() const {
    alignas(64) float mean[kMaxHead];
    find_mean(kKey, mean);
    const int groups = size_ / group_;
    for (int slot = 0; slot < slots_; ++slot) {
      alignas(64) float key[kMaxHead];
      for (int d = 0; d < size_; d += kLanes) store(key + d, centred(kKey, slot, d, mean));
      transform_head(key, size_, 1);
      int8_t* column = keys_ + size_t(slot / kPanel) * kPanel * size_ + slot % kPanel * 4;
      for (int group = 0; group < groups; ++group) {
        const int first = group * group_;
        Lanes largest = splat(0);
        for (int d = first; d < first + group_; d += kLanes) largest = max(abs(load(key + d)), largest);
        uint16_t scale[kLanes];
        const Lanes inverse = inverse_scale(splat(max_of(largest)), scale);
        key_scales_[(size_t(slot / kPanel) * groups + group) * kPanel + slot % kPanel] = scale[0];
        for (int d = first; d < first + group_; d += kLanes) {
          int8_t levels[kLanes];
          store(levels, clamp(load(key + d) * inverse, 127));
          for (int i = 0; i < kLanes; i += 4) std::memcpy(column + (d + i) * kPanel, levels + i, 4);
        }
      }
    }
  }

  void pack_values() const {
    find_mean(kValue, mean_value_);
    for (int first = 0; first < slots_; first += kKeyGroup) {
      for (int d = 0; d < size_; d += kLanes) {
        Lanes x[kKeyGroup], largest = splat(0);
        for (int i = 0; i < kKeyGroup; ++i)
          largest = max(abs(x[i] = centred(kValue, first + i, d, mean_value_)), largest);
        const size_t panel = d / kPanel, column = d % kPanel;
        const Lanes inverse =
            inverse_scale(largest, value_scales_ + (panel * key_groups_ + first / kKeyGroup) * kPanel + column);
        for (int i = 0; i < kKeyGroup; i += 4) {
          Words words[kParts] = {};
          for (int byte = 0; byte < 4; ++byte) {
            const Lanes levels = clamp(x[i + byte] * inverse, 127);
            for (int p = 0; p < kParts; ++p) words[p] |= (bits_as<Words>(rounded(levels.part[p])) & 255) << 8 * byte;
          }
          std::memcpy(values_ + (panel * slots_ + first + i) * kPanel + column * 4, words, sizeof words);
        }
      }
    }
  }

  void attend(int first_row, int rows) const {
    const ProductUnit unit(rows);
    Arena memory;
    Workspace(*this, memory);
    memory.next = reinterpret_cast<uintptr_t>(scratch(Scratch::kTask, memory.next));
    const Workspace own(*this, memory);
    quantize_queries(own.queries, first_row, rows);
    const Matrix keys = {8, slots_ / kPanel, size_, group_, keys_, key_scales_, nullptr};
    for (int group = 0; group < key_groups_; ++group) {
      Scores scores;
      for (int i = 0; i < kKeyGroup / kPanel; ++i) {
        multiply<8>(scores[i], rows, own.queries, keys, group * (kKeyGroup / kPanel) + i, stay());
      }
      if (group + 1 == key_groups_) hide_padding(scores, rows);
      for (int row = 0; row < rows; ++row) weigh(own, scores, group, row, rows);
    }
    float totals[kTileRows];
    for (int row = 0; row < rows; ++row) totals[row] = scale_groups(own, row, rows);
    for (int group = 0; group < key_groups_; ++group) arrange_group<8>(own.weights, rows, group, kKeyGroup);
    const Matrix values = {8, size_ / kPanel, slots_, kKeyGroup, values_, value_scales_, nullptr};
    for (int panel = 0; panel < values.panels; ++panel) {
      PanelRow sums[kTileRows];
      multiply<8>(sums, rows, own.weights, values, panel, stay());
      for (int i = 0; i < 2 * rows; ++i) {
        const int row = i / 2, d = panel * kPanel + i % 2 * kLanes;
        float* to = op_.output + (size_t(first_row + row) * op_.heads + head_) * op_.head_size;
        const Lanes result = fma(sums[row][i % 2], splat(1 / totals[row]), load(mean_value_ + d));
        if (d < op_.head_size) store_some(to + d, result, op_.head_size - d);
      }
    }
  }

 private:
  enum Part { kQuery, kKey, kValue };
  using Scores = PanelRow[kKeyGroup / kPanel][kTileRows];  // of one group of keys

  // Of one tile of queries.
  struct Workspace {
    QuantizedRows queries, weights;
    float* peaks;  // [row][group of keys]
    Lanes* sums;   // of each group's weights, before they are rounded

    Workspace(const IntHead& head, Arena& memory)
        : queries(tile(memory, head.size_, head.group_)),
          weights(tile(memory, head.slots_, kKeyGroup)),
          peaks(memory.take<float>(kTileRows * head.key_groups_)),
          sums(memory.take<Lanes>(kTileRows * head.key_groups_)) {}

    static QuantizedRows tile(Arena& memory, int inputs, int group) {
      return {memory.take<int8_t>(size_t(kTileRows) * inputs), memory.take<GroupInfo>(kTileRows * (inputs / group)),
              memory.take<RotatedWords>(rotates(8, kTileRows) ? inputs / group * rotated_lines(group) : 0)};
    }
  };

  // Keys and values are in the core's own cache, and are read in order.
  Prefetch stay() const { return {reinterpret_cast<uintptr_t>(mean_value_), 0}; }

  FORETREE_INLINE Lanes given(Part part, int row, int d) const {
    const float* from = op_.qkv + ((size_t(row) * 3 + part) * op_.heads + head_) * op_.head_size;
    return load_some(from + lesser(d, op_.head_size), op_.head_size - d);
  }
  FORETREE_INLINE Lanes centred(Part part, int slot, int d, const float* mean) const {
    return slot < op_.rows ? given(part, slot, d) - load(mean + d) : splat(0);
  }
  void find_mean(Part part, float* mean) const {
    std::memset(mean, 0, size_ * sizeof(float));
    for (int row = 0; row < op_.rows; ++row) {
      for (int d = 0; d < size_; d += kLanes) store(mean + d, load(mean + d) + given(part, row, d));
    }
    for (int d = 0; d < size_; d += kLanes) store(mean + d, load(mean + d) / splat(float(op_.rows)));
  }

  // Its scores come out as powers of two.
  void quantize_queries(const QuantizedRows& to, int first_row, int rows) const {
    struct Query {
      const IntHead& head;
      int row;
      float factor;
      FORETREE_INLINE Lanes at(int d) const { return head.given(kQuery, row, d) * splat(factor); }
    };
    for (int row = 0; row < rows; ++row) {
      with_group(group_, [&](auto count) {
        const Query query = {*this, first_row + row, op_.scale * 1.44269504f / float(group_)};
        quantize_row<count.value>(query, 8, to, row, rows, 0, size_ / group_);
      });
    }
    for (int group = 0; group < size_ / group_; ++group) arrange_group<8>(to, rows, group, group_);
  }

  void hide_padding(Scores& scores, int rows) const {
    for (int slot = op_.rows - (slots_ - kKeyGroup); slot < kKeyGroup; ++slot) {
      for (int row = 0; row < rows; ++row)
        reinterpret_cast<float*>(scores[slot / kPanel][row])[slot % kPanel] = -kInfinity;
    }
  }

  // The best key of each group gets the level 127.
  FORETREE_INLINE void weigh(const Workspace& own, const Scores& scores, int group, int row, int rows) const {
    constexpr int kCount = kKeyGroup / kLanes;
    Lanes largest = splat(-0x1p100f), sum = splat(0), rounded_sum = splat(0);
    FORETREE_UNROLL
    for (int i = 0; i < kCount; ++i) largest = max(scores[i / 2][row][i % 2], largest);
    const float peak = own.peaks[row * key_groups_ + group] = max_of(largest);
    int8_t* bytes = own.weights.values + group * kKeyGroup * rows;
    FORETREE_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const Lanes weights = weight_level(scores[i / 2][row][i % 2] - splat(peak));
      sum = sum + weights, rounded_sum = rounded_sum + (weights + splat(kRounder) - splat(kRounder));
      FORETREE_UNROLL
      for (int p = 0; p < kParts; ++p) {
        narrow_bytes(bytes + place_of(i * kLanes + p * kWidth, row, rows), rounded(weights.part[p]));
      }
    }
    own.sums[row * key_groups_ + group] = sum;
    own.weights.groups[group * rows + row] = {0, -weight_offset(8) * int32_t(sum_of(rounded_sum)), 0, 0, false};
  }

  // Gives each group of a row's weights its scale, and returns the sum of them all.
  float scale_groups(const Workspace& own, int row, int rows) const {
    const float* peaks = own.peaks + row * key_groups_;
    float peak = peaks[0];
    for (int group = 1; group < key_groups_; ++group) peak = greater(peaks[group], peak);
    Lanes total = splat(0);
    for (int first = 0; first < key_groups_; first += kLanes) {
      float scales[kLanes];
      store(scales, weight_level(load_some(peaks + first, key_groups_ - first, peak) - splat(peak)));
      for (int group = first; group < lesser(first + kLanes, key_groups_); ++group) {
        own.weights.groups[group * rows + row].scale = scales[group - first];
        total = fma(own.sums[row * key_groups_ + group], splat(scales[group - first]), total);
      }
    }
    return sum_of(total);
  }

  const FullAttention& op_;
  int head_, size_, group_, key_groups_, slots_;
  int8_t *keys_, *values_;
  uint16_t *key_scales_, *value_scales_;
  float* mean_value_;
};

inline void int_attention(const FullAttention& op, const Pool& pool) {
  Arena measured;
  IntHead(op, 0, measured);
  const auto first = reinterpret_cast<uintptr_t>(scratch(Scratch::kShared, op.heads * measured.next));
  const auto head_at = [&](int head) {
    Arena memory = {first + head * measured.next};
    return IntHead(op, head, memory);
  };
  for_each(pool, true, 2 * op.heads,
           [&](int task) { task % 2 ? head_at(task / 2).pack_values() : head_at(task / 2).pack_keys(); });
  const Pieces tiles(op.rows, kTileRows);
  for_each(pool, true, op.heads * tiles.pieces, [&](int task) {
    const int tile = task % tiles.pieces;
    head_at(task / tiles.pieces).attend(tiles.start(tile), tiles.size(tile));
  });
}

}  // namespace foretree::FORETREE_SET
