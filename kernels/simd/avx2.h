// AVX2 with FMA and F16C. simd/lanes.h lists what an instruction set provides.
#pragma once
#include "simd/ymm.h"

namespace foretree::FORETREE_SET {

// Up to six rows, two registers of columns share each broadcast. More rows leave room for only one.
constexpr int int_rows(int bits) { return bits == 4 ? 9 : 4; }
constexpr bool rotates(int bits, int rows) { return bits == 4 && rows > 6; }
constexpr int int_registers(int bits, int rows) { return rotates(bits, rows) ? 1 : rows <= 2 ? 4 : 2; }

constexpr bool kShortSums = true;
constexpr int weight_offset(int bits) { return bits == 4 ? 8 : 0; }
using Int4Sums = Ints;

inline Ints widen_sums(Ints sum) { return (Ints)_mm256_madd_epi16((__m256i)sum, _mm256_set1_epi16(1)); }
inline Ints dot_int4(Ints sum, Ints weights, Ints inputs) {
  sum = (Ints)_mm256_add_epi16((__m256i)sum, _mm256_maddubs_epi16((__m256i)weights, (__m256i)inputs));
  asm("" : "+x"(sum));  // or the compiler regroups the additions and spills their terms
  return sum;
}
inline Ints dot_int8(Ints sum, Ints weights, Ints inputs) {
  // Moving the weight's sign to the input keeps each pair within 2 * 127 * 127, short of vpmaddubsw's saturation.
  const __m256i signed_inputs = _mm256_sign_epi8((__m256i)inputs, (__m256i)weights);
  sum += widen_sums((Ints)_mm256_maddubs_epi16(_mm256_abs_epi8((__m256i)weights), signed_inputs));
  asm("" : "+x"(sum));
  return sum;
}

}  // namespace foretree::FORETREE_SET
