// AVX2 with FMA and F16C. simd/lanes.h lists what an instruction set provides.
#pragma once
#include <immintrin.h>

#include <cstdint>

namespace foretree::FORETREE_SET {

constexpr int kWidth = 8;
using Floats = float __attribute__((vector_size(32)));
using Ints = int32_t __attribute__((vector_size(32)));
using Words = uint32_t __attribute__((vector_size(32)));

constexpr int kFloatRows = 3;
constexpr int kIntRows = 4;
constexpr int int_registers(int rows) { return rows == 1 ? 4 : 2; }

inline Floats fused(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline Floats widen_halves(const uint16_t* from) { return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)from)); }
inline void narrow_halves(uint16_t* to, Floats x) {
  _mm_storeu_si128((__m128i*)to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}
inline void narrow_bytes(int8_t* to, Ints x) {
  const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
  _mm_storel_epi64((__m128i*)to, _mm_packs_epi16(shorts, shorts));
}

// Over 32 inputs a 16-bit lane gathers 16 products of at most 15 * 127, which cannot overflow.
constexpr bool kShortSums = true;
constexpr int kInt8Offset = 0;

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
