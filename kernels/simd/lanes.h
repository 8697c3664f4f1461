// Sixteen logical lanes over whatever registers the CPU has, so that every instruction set
// performs the same float operations in the same order.
//
// An instruction set's header provides:
//   Floats, Ints, Words           its registers, of kWidth lanes
//   fused                         a * b + c, rounded once
//   widen_halves, narrow_halves   fp16 loads and stores; widen_bytes and narrow_bytes are those of int8
//   dot_int4, dot_int8            per lane, four weight bytes times four input bytes, added to a sum
//   Int4Sums, widen_sums          what dot_int4 adds to, and that as 32-bit lanes
//   kShortSums                    whether a lane of Int4Sums is two sums of 16 bits, which a group can overflow
//   weight_offset                 what a dot product adds to each weight
//   kFloatRows, int_rows, int_registers   the register tiles of the two matrix products
//   kRowRun, rotates              the layout of a tile's inputs (compute/quantized_rows.h)
// AMX has a product of its own, and needs no dot products, sums or int_registers.
#pragma once
#include <cstdint>
#include <cstring>
#include <utility>

#ifndef FORETREE_UNROLL
#define FORETREE_UNROLL _Pragma("GCC unroll 16")
#endif
#define FORETREE_INLINE inline __attribute__((always_inline))

namespace foretree::FORETREE_SET {

constexpr int kLanes = 16;
constexpr int kParts = kLanes / kWidth;
constexpr float kInfinity = __builtin_inff();

// Not std::min and std::max: the linker may give one set's copy of a shared template to all sets.
template <class T>
constexpr T lesser(T a, T b) {
  return a < b ? a : b;
}
template <class T>
constexpr T greater(T a, T b) {
  return a > b ? a : b;
}

template <class T>
FORETREE_INLINE T read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}
template <class To, class From>
FORETREE_INLINE To bits_as(From value) {
  return __builtin_bit_cast(To, value);
}
template <class Register, class Number>
FORETREE_INLINE Register broadcast(Number value) {
  return value - Register{};
}
template <class Integers, class Result = Floats>  // Clang checks a discarded branch unless its types are parameters
FORETREE_INLINE Result to_floats(Integers x) {
  if constexpr (kWidth == 1) {
    return x;
  } else {
    return __builtin_convertvector(x, Result);
  }
}

// Adding this rounds a float to an integer, which then sits in the low bits.
constexpr float kRounder = 0x1.8p23f;
FORETREE_INLINE Ints rounded(Floats x) { return bits_as<Ints>(x + kRounder) - bits_as<int32_t>(kRounder); }

template <int... Lane>
constexpr Ints lane_numbers(std::integer_sequence<int, Lane...>) {
  return Ints{Lane...};
}
constexpr Ints lane_numbers() { return lane_numbers(std::make_integer_sequence<int, kWidth>{}); }

struct Lanes {
  Floats part[kParts];
};

using PanelRow = Lanes[2];  // 32 columns of a product
FORETREE_INLINE Floats& register_of(PanelRow& row, unsigned index) { return reinterpret_cast<Floats*>(row)[index]; }

template <class Function, class... Operands>
FORETREE_INLINE Lanes map(Function function, Operands... operands) {
  Lanes result;
  FORETREE_UNROLL
  for (int p = 0; p < kParts; ++p) result.part[p] = function(operands.part[p]...);
  return result;
}

FORETREE_INLINE Lanes splat(float value) {
  return map([=] { return broadcast<Floats>(value); });
}
template <int Rows>
FORETREE_INLINE void clear_rows(PanelRow* rows) {
  FORETREE_UNROLL
  for (int r = 0; r < Rows; ++r) rows[r][0] = rows[r][1] = splat(0);
}
FORETREE_INLINE Lanes operator+(Lanes a, Lanes b) {
  return map([](Floats x, Floats y) { return x + y; }, a, b);
}
FORETREE_INLINE Lanes operator-(Lanes a, Lanes b) {
  return map([](Floats x, Floats y) { return x - y; }, a, b);
}
FORETREE_INLINE Lanes operator*(Lanes a, Lanes b) {
  return map([](Floats x, Floats y) { return x * y; }, a, b);
}
FORETREE_INLINE Lanes operator/(Lanes a, Lanes b) {
  return map([](Floats x, Floats y) { return x / y; }, a, b);
}
FORETREE_INLINE Lanes fma(Lanes a, Lanes b, Lanes c) {
  return map([](Floats x, Floats y, Floats z) { return fused(x, y, z); }, a, b, c);
}
// Where `a` is NaN, max and min give `b`.
FORETREE_INLINE Lanes max(Lanes a, Lanes b) {
  return map([](Floats x, Floats y) { return x > y ? x : y; }, a, b);
}
FORETREE_INLINE Lanes min(Lanes a, Lanes b) {
  return map([](Floats x, Floats y) { return x < y ? x : y; }, a, b);
}
FORETREE_INLINE Lanes abs(Lanes a) {
  return map([](Floats x) { return bits_as<Floats>(bits_as<Ints>(x) & 0x7fffffff); }, a);
}
FORETREE_INLINE Lanes clamp(Lanes a, float bound) { return min(max(a, splat(-bound)), splat(bound)); }

FORETREE_INLINE Lanes load(const float* from) {
  Lanes result;
  FORETREE_UNROLL
  for (int p = 0; p < kParts; ++p) result.part[p] = read<Floats>(from + p * kWidth);
  return result;
}
FORETREE_INLINE Lanes load(const uint16_t* from) {
  Lanes result;
  FORETREE_UNROLL
  for (int p = 0; p < kParts; ++p) result.part[p] = widen_halves(from + p * kWidth);
  return result;
}
FORETREE_INLINE Lanes load(const int8_t* from) {
  Lanes result;
  FORETREE_UNROLL
  for (int p = 0; p < kParts; ++p) result.part[p] = to_floats(widen_bytes(from + p * kWidth));
  return result;
}
FORETREE_INLINE void store(float* to, Lanes value) {
  FORETREE_UNROLL
  for (int p = 0; p < kParts; ++p) std::memcpy(to + p * kWidth, &value.part[p], sizeof(Floats));
}
FORETREE_INLINE void store(uint16_t* to, Lanes value) {
  FORETREE_UNROLL
  for (int p = 0; p < kParts; ++p) narrow_halves(to + p * kWidth, value.part[p]);
}

// Rounds numbers from -127 to 127.
FORETREE_INLINE void store(int8_t* to, Lanes value) {
  FORETREE_UNROLL
  for (int p = 0; p < kParts; ++p) narrow_bytes(to + p * kWidth, rounded(value.part[p]));
}

// For the end of a row, where only `count` numbers exist: any count is allowed.
FORETREE_INLINE Lanes load_some(const float* from, int count, float filler = 0) {
  if (count >= kLanes) return load(from);
  float padded[kLanes];
  for (int i = 0; i < kLanes; ++i) padded[i] = i < count ? from[i] : filler;
  return load(padded);
}
FORETREE_INLINE void store_some(float* to, Lanes value, int count) {
  if (count >= kLanes) return store(to, value);
  float padded[kLanes];
  store(padded, value);
  for (int i = 0; i < count; ++i) to[i] = padded[i];
}

template <int Distance, class Register, int... Lane>
FORETREE_INLINE Register exchange_within(Register x, std::integer_sequence<int, Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(x, x, (Lane ^ Distance)...);
#else
  return __builtin_shuffle(x, decltype(x < x){(Lane ^ Distance)...});
#endif
}

// For a mask that is known when compiling. GCC would make `mask ? a : b` a slower, variable blend.
template <class Register>
FORETREE_INLINE Register blend(decltype(Register{} < Register{}) mask, Register a, Register b) {
#ifdef __clang__
  return mask ? a : b;
#else
  return __builtin_shuffle(b, a, lane_numbers() + (mask & kWidth));
#endif
}

// Lane i takes the value of lane i ^ Distance.
template <int Distance>
FORETREE_INLINE Lanes exchange(Lanes x) {
  Lanes result;
  FORETREE_UNROLL
  for (int p = 0; p < kParts; ++p) {
    if constexpr (Distance >= kWidth) {
      result.part[p] = x.part[p ^ (Distance / kWidth)];
    } else {
      result.part[p] = exchange_within<Distance>(x.part[p], std::make_integer_sequence<int, kWidth>{});
    }
  }
  return result;
}

FORETREE_INLINE float first_lane(Lanes x) { return read<float>(&x.part[0]); }

template <class Combine>
FORETREE_INLINE float reduce(Lanes x, Combine combine) {
  x = combine(x, exchange<8>(x));
  x = combine(x, exchange<4>(x));
  x = combine(x, exchange<2>(x));
  x = combine(x, exchange<1>(x));
  return first_lane(x);
}
FORETREE_INLINE float sum_of(Lanes x) {
  return reduce(x, [](Lanes a, Lanes b) { return a + b; });
}
FORETREE_INLINE float max_of(Lanes x) {
  return reduce(x, [](Lanes a, Lanes b) { return max(a, b); });
}

// Calls `function` with `count` (1 to Most) as a compile-time constant.
template <int Most, class Function>
FORETREE_INLINE void with_constant(int count, Function function) {
  if constexpr (Most > 1) {
    if (count < Most) return with_constant<Most - 1>(count, function);
  }
  function(std::integral_constant<int, Most>{});
}

}  // namespace foretree::FORETREE_SET
