// AVX-512 without VNNI: the arithmetic of avx2.h, in twice as many registers of twice the width.
#pragma once
#include "simd/zmm.h"

namespace foretree::FORETREE_SET {

constexpr int kRowRun = 32;
constexpr int int_rows(int bits) { return bits == 4 ? 12 : 10; }
constexpr bool rotates(int /*bits*/, int /*rows*/) { return false; }
constexpr int int_registers(int /*bits*/, int /*rows*/) { return 2; }

constexpr bool kShortSums = true;
constexpr int weight_offset(int bits) { return bits == 4 ? 8 : 0; }
using Int4Sums = Ints;

inline Ints widen_sums(Ints sum) { return (Ints)_mm512_madd_epi16((__m512i)sum, _mm512_set1_epi16(1)); }
inline Ints dot_int4(Ints sum, Ints weights, Ints inputs) {
  sum = (Ints)_mm512_add_epi16((__m512i)sum, _mm512_maddubs_epi16((__m512i)weights, (__m512i)inputs));
  asm("" : "+v"(sum));
  return sum;
}
inline Ints dot_int8(Ints sum, Ints weights, Ints inputs) {
  const __m512i signed_inputs =
      _mm512_mask_sub_epi8((__m512i)inputs, _mm512_movepi8_mask((__m512i)weights), __m512i{}, (__m512i)inputs);
  sum += widen_sums((Ints)_mm512_maddubs_epi16(_mm512_abs_epi8((__m512i)weights), signed_inputs));
  asm("" : "+v"(sum));
  return sum;
}

}  // namespace foretree::FORETREE_SET
