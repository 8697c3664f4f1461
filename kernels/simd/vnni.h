// The dot products of VNNI, at either width.
#pragma once

namespace foretree::FORETREE_SET {

constexpr bool rotates(int /*bits*/, int /*rows*/) { return false; }
constexpr bool kShortSums = false;
constexpr int weight_offset(int bits) { return bits == 4 ? 8 : 128; }  // vpdpbusd wants one unsigned operand
using Int4Sums = Ints;

inline Ints dot_int4(Ints sum, Ints weights, Ints inputs) {
#if defined(FORETREE_EMULATE_VNNI)  // for tests: qemu lacks it too
  for (int shift = 0; shift < 32; shift += 8) {
    sum += (weights >> shift & 255) * ((Ints)((Words)inputs << (24 - shift)) >> 24);
  }
#elif defined(__AVX512VNNI__)
  // With the intrinsic, GCC copies each accumulator to another register and back.
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(inputs));
#else
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(weights), "x"(inputs));
#endif
  return sum;
}
inline Ints dot_int8(Ints sum, Ints weights, Ints inputs) {
  return dot_int4(sum, weights ^ int32_t(0x80808080), inputs);
}
inline Ints widen_sums(Ints sum) { return sum; }

}  // namespace foretree::FORETREE_SET
