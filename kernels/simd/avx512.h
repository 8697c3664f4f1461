// AVX-512 with VNNI. simd/lanes.h lists what an instruction set provides.
#pragma once
#include <immintrin.h>

#include <cstdint>

namespace foretree::FORETREE_SET {

constexpr int kWidth = 16;
using Floats = float __attribute__((vector_size(64)));
using Ints = int32_t __attribute__((vector_size(64)));
using Words = uint32_t __attribute__((vector_size(64)));

constexpr int kFloatRows = 12;
constexpr int kIntRows = 12;
constexpr int int_registers(int /*rows*/) { return 2; }

inline Floats fused(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline Floats widen_halves(const uint16_t* from) { return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i*)from)); }
inline void narrow_halves(uint16_t* to, Floats x) {
  _mm256_storeu_si256((__m256i*)to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}
inline void narrow_bytes(int8_t* to, Ints x) { _mm_storeu_si128((__m128i*)to, _mm512_cvtepi32_epi8((__m512i)x)); }

constexpr bool kShortSums = false;
constexpr int kInt8Offset = 128;  // vpdpbusd wants one unsigned operand

inline Ints dot_int4(Ints sum, Ints weights, Ints inputs) {
  // With the intrinsic, GCC copies each accumulator to another register and back.
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(inputs));
  return sum;
}
inline Ints dot_int8(Ints sum, Ints weights, Ints inputs) {
  return dot_int4(sum, weights ^ int32_t(0x80808080), inputs);
}
inline Ints widen_sums(Ints sum) { return sum; }

}  // namespace foretree::FORETREE_SET
