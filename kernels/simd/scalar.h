// The reference, for any CPU: a register is one number. simd/lanes.h lists what an instruction set provides.
#pragma once
#include <cstdint>

// Sixteen copies of every operation would take longer to compile than all other sets together.
#define FORETREE_UNROLL _Pragma("GCC unroll 1")

namespace foretree::FORETREE_SET {

constexpr int kWidth = 1;
using Floats = float;
using Ints = int32_t;
using Words = uint32_t;

constexpr int kFloatRows = 1;
constexpr int kRowRun = 32;
constexpr int int_rows(int /*bits*/) { return 2; }
constexpr bool rotates(int /*bits*/, int /*rows*/) { return false; }
constexpr int int_registers(int /*bits*/, int /*rows*/) { return 4; }

// Not the C library's, since MinGW's rounds twice. An inexact sum of doubles is made odd, and then rounds rightly.
inline Floats fused(Floats a, Floats b, Floats c) {
#ifdef __FP_FAST_FMAF
  return __builtin_fmaf(a, b, c);
#else
  const double product = double(a) * b, sum = product + c, taken = sum - product;
  const double lost = (product - (sum - taken)) + (c - taken);
  const uint64_t bits = __builtin_bit_cast(uint64_t, sum), inexact = lost < 0 || lost > 0;
  return float(__builtin_bit_cast(double, (bits - (inexact & ((lost < 0) != (sum < 0)))) | inexact));
#endif
}

// Finite values only: neither the exporter nor the cache stores others.
inline Floats widen_halves(const uint16_t* from) {
  const uint32_t magnitude = *from & 0x7fffu;
  const float value = magnitude < 0x400 ? float(magnitude) * 0x1p-24f
                                        : __builtin_bit_cast(float, (magnitude << 13) + ((127u - 15u) << 23));
  return *from & 0x8000u ? -value : value;
}
inline void narrow_halves(uint16_t* to, Floats x) {
  const uint32_t bits = __builtin_bit_cast(uint32_t, x), magnitude = bits & 0x7fffffffu;
  // Adding 0.5 rounds a subnormal half to its last place, 2^-24.
  const uint32_t subnormal = __builtin_bit_cast(uint32_t, __builtin_fabsf(x) + 0.5f) & 0x7ffu;
  const uint32_t normal = (magnitude - ((127u - 15u) << 23) + 0xfffu + (magnitude >> 13 & 1)) >> 13;
  *to = uint16_t((bits >> 16 & 0x8000u) | (__builtin_fabsf(x) < 0x1p-14f ? subnormal : normal));
}
inline Ints widen_bytes(const int8_t* from) { return *from; }
inline void narrow_bytes(int8_t* to, Ints x) { *to = int8_t(x); }

constexpr bool kShortSums = false;
constexpr int weight_offset(int bits) { return bits == 4 ? 8 : 0; }
using Int4Sums = Ints;

inline Ints dot_int8(Ints sum, Ints weights, Ints inputs) {
  for (int shift = 0; shift < 32; shift += 8) sum += int8_t(weights >> shift) * int8_t(inputs >> shift);
  return sum;
}
inline Ints dot_int4(Ints sum, Ints weights, Ints inputs) { return dot_int8(sum, weights, inputs); }
inline Ints widen_sums(Ints sum) { return sum; }

}  // namespace foretree::FORETREE_SET
