// A tile of input rows at int8: how it is made, and the two forms in which a product reads it.
#pragma once
#include "compute/functions.h"
#include "kernels.h"

namespace foretree::FORETREE_SET {

// Of one row. The offsets cancel the constant in unsigned weights. For short sums, each holds two of 16 bits.
struct GroupInfo {
  float scale;
  int32_t offset;
  int32_t early_offset, late_offset;  // of each half of the group
  int32_t may_overflow;               // short sums, unless they are widened after each half
};

// One word of each row, over and over. A load at word r has row (r + c) % rows in lane c.
struct alignas(64) RotatedWords {
  int32_t words[16];
};
enum Field { kScale, kOffset, kEarlyOffset, kLateOffset, kFields };

struct QuantizedRows {
  int8_t* values;         // [run][row][kRowRun]
  GroupInfo* groups;      // [group][row]
  RotatedWords* rotated;  // if the tile rotates: for each group, the fields and then each four inputs
};

constexpr int place_of(int input, int row, int rows) {
  return (input / kRowRun * rows + row) * kRowRun + input % kRowRun;
}
constexpr int rotated_lines(int group) { return kFields + group / 4; }

// The sums of the lanes 0, 1, 4, 5 and so on, and of the others: what each half of a short sum multiplies.
struct PairSums {
  int32_t low, high;
  explicit PairSums(Lanes x) {
    x = x + exchange<8>(x), x = x + exchange<4>(x), x = x + exchange<1>(x);
    float sums[kLanes];
    store(sums, x);
    low = int32_t(sums[0]), high = int32_t(sums[2]);
  }
  int32_t offsets() const { return int32_t(uint32_t(uint16_t(-8 * low)) | uint32_t(-8 * high) << 16); }
};

// A short sum may wrap on the way, and only its end must fit. That of 64 inputs always does, at 32 * 8 * 127.
template <int Count>
FORETREE_INLINE GroupInfo short_sum_info(float scale, const Lanes (&levels)[Count]) {
  Lanes halves[2] = {splat(0), splat(0)}, magnitudes = splat(0);
  FORETREE_UNROLL
  for (int i = 0; i < Count; ++i) {
    halves[2 * i / Count] = halves[2 * i / Count] + levels[i];
    magnitudes = magnitudes + abs(levels[i]);
  }
  GroupInfo info = {scale, PairSums(halves[0] + halves[1]).offsets(), 0, 0, false};
  if constexpr (Count * kLanes == kMaxGroup) {
    const PairSums bound(magnitudes);
    info.early_offset = PairSums(halves[0]).offsets(), info.late_offset = PairSums(halves[1]).offsets();
    info.may_overflow = 8 * greater(bound.low, bound.high) > INT16_MAX;
  }
  return info;
}

// Rounds to -127 to 127, and returns the scale.
template <int Count>
FORETREE_INLINE float round_to_int8(Lanes (&x)[Count]) {
  Lanes largest = splat(0x1p-100f);
  FORETREE_UNROLL
  for (int i = 0; i < Count; ++i) largest = max(largest, abs(x[i]));  // in this order, a NaN reaches the scale
  const float peak = max_of(largest);
  FORETREE_UNROLL
  for (int i = 0; i < Count; ++i) x[i] = clamp(x[i] * splat(127 / peak), 127) + splat(kRounder) - splat(kRounder);
  return peak / 127;
}

// The Hadamard transform spreads outliers over their group, so that int8 loses little. The weights undo it.
template <int Count, class Input>
void quantize_row(const Input& input, int bits, QuantizedRows to, int row, int rows, int first_group, int end_group) {
  for (int group = first_group; group < end_group; ++group) {
    Lanes x[Count], total = splat(0);
    FORETREE_UNROLL
    for (int i = 0; i < Count; ++i) x[i] = input.at((group * Count + i) * kLanes);
    hadamard(x);
    const float scale = round_to_int8(x);
    int8_t* bytes = to.values + group * Count * kLanes * rows;
    FORETREE_UNROLL
    for (int i = 0; i < Count; ++i) {
      total = total + x[i];
      FORETREE_UNROLL
      for (int p = 0; p < kParts; ++p) {
        narrow_bytes(bytes + place_of(i * kLanes + p * kWidth, row, rows), rounded(x[i].part[p]));
      }
    }
    to.groups[group * rows + row] = kShortSums && bits == 4
                                        ? short_sum_info(scale, x)
                                        : GroupInfo{scale, -weight_offset(bits) * int32_t(sum_of(total)), 0, 0, false};
  }
}

// One group of a tile. Every lane of an operand holds the same row.
template <int Rows>
struct BroadcastInputs {
  const int8_t* values;
  const GroupInfo* info;

  BroadcastInputs(const QuantizedRows& tile, int index, int group)
      : values(tile.values + index * group * Rows), info(tile.groups + index * Rows) {}
  Ints four(int input, int row) const { return broadcast<Ints>(read<int32_t>(values + place_of(input, row, Rows))); }
  Ints field(Field field, int row) const {
    return broadcast<Ints>(read<int32_t>(reinterpret_cast<const char*>(info + row) + 4 * field));
  }
  void skip(int inputs) { values += inputs * Rows; }
};

// The same, where operand r has row (r + c) % Rows in lane c. A multiplication can load such an operand itself,
// whereas a broadcast is an instruction of its own, and with 16 registers too few products share one.
template <int Rows>
struct RotatedInputs {
  const RotatedWords *fields, *values;

  RotatedInputs(const QuantizedRows& tile, int index, int group)
      : fields(tile.rotated + index * rotated_lines(group)), values(fields + kFields) {}
  Ints four(int input, int row) const { return read<Ints>(values[input / 4].words + row); }
  Ints field(Field field, int row) const { return read<Ints>(fields[field].words + row); }
  void skip(int inputs) { values += inputs / 4; }
};

template <int Rows, class Operand>
FORETREE_INLINE void rotate_words(RotatedWords& to, Operand operand) {
  static_assert(Rows + kWidth - 1 <= 16);
  FORETREE_UNROLL
  for (int first = 0; first < 16; first += kWidth) {
    Ints words = operand(0);
    FORETREE_UNROLL
    for (int r = 1; r < Rows; ++r) words = blend((lane_numbers() + first) % Rows == r, operand(r), words);
    std::memcpy(to.words + first, &words, sizeof words);
  }
}

template <int Rows>
void rotate_group(const QuantizedRows& tile, int index, int group) {
  BroadcastInputs<Rows> inputs(tile, index, group);
  RotatedWords* line = tile.rotated + index * rotated_lines(group);
  for (int field = 0; field < kFields; ++field) {
    rotate_words<Rows>(*line++, [&](int row) { return inputs.field(Field(field), row); });
  }
  for (int run = 0; run < group; run += kRowRun, inputs.skip(kRowRun)) {
    for (int input = 0; input < kRowRun; input += 4) {
      rotate_words<Rows>(*line++, [&](int row) { return inputs.four(input, row); });
    }
  }
}

// Once all rows of a group are written.
template <int Bits>
void arrange_group(const QuantizedRows& tile, int rows, int index, int group) {
  if constexpr (rotates(Bits, int_rows(Bits))) {
    with_constant<int_rows(Bits)>(rows, [&](auto count) {
      if constexpr (rotates(Bits, count.value)) rotate_group<count.value>(tile, index, group);
    });
  }
}

// Puts the results of RotatedInputs back in their rows: lane c moves on by c rows, a bit of c at a time.
template <int Rows>
FORETREE_INLINE void unrotate(Floats (&x)[Rows]) {
  FORETREE_UNROLL
  for (int bit = 1; bit < kWidth; bit *= 2) {
    Floats moved[Rows];
    FORETREE_UNROLL
    for (int r = 0; r < Rows; ++r) moved[(r + bit) % Rows] = x[r];
    FORETREE_UNROLL
    for (int r = 0; r < Rows; ++r) x[r] = blend((lane_numbers() & bit) != 0, moved[r], x[r]);
  }
}

}  // namespace foretree::FORETREE_SET
