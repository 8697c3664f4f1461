// The 128-bit registers of Arm NEON.
#pragma once
#include <arm_neon.h>

#include <cstdint>
#include <cstring>

namespace foretree::FORETREE_SET {

constexpr int kWidth = 4;
using Floats = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));
using Words = uint32_t __attribute__((vector_size(16)));

constexpr int kFloatRows = 3;

inline Floats fused(Floats a, Floats b, Floats c) {
  return (Floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}
inline Floats widen_halves(const uint16_t* from) { return (Floats)vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from))); }
inline void narrow_halves(uint16_t* to, Floats x) { vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32((float32x4_t)x))); }
inline Ints widen_bytes(const int8_t* from) {
  int8x8_t bytes = {};
  std::memcpy(&bytes, from, 4);
  return (Ints)vmovl_s16(vget_low_s16(vmovl_s8(bytes)));
}
inline void narrow_bytes(int8_t* to, Ints x) {
  const int16x4_t shorts = vmovn_s32((int32x4_t)x);
  const int8x8_t bytes = vmovn_s16(vcombine_s16(shorts, shorts));
  std::memcpy(to, &bytes, 4);
}

}  // namespace foretree::FORETREE_SET
