// AVX-512 with VNNI. simd/lanes.h lists what an instruction set provides.
#pragma once
#include "simd/zmm.h"
// This needs the registers.
#include "simd/vnni.h"

namespace foretree::FORETREE_SET {

constexpr int kRowRun = 32;
constexpr int int_rows(int /*bits*/) { return 12; }
constexpr int int_registers(int /*bits*/, int /*rows*/) { return 2; }

}  // namespace foretree::FORETREE_SET
