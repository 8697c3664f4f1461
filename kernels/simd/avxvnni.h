// AVX-VNNI, as in Intel's laptops and mini PCs. simd/lanes.h lists what an instruction set provides.
#pragma once
#include "simd/ymm.h"
// This needs the registers.
#include "simd/vnni.h"

namespace foretree::FORETREE_SET {

// A dot product takes five cycles and two start in each, so a tile wants ten sums or more.
constexpr int int_rows(int /*bits*/) { return 6; }
constexpr int int_registers(int /*bits*/, int rows) { return rows <= 2 ? 4 : 2; }

}  // namespace foretree::FORETREE_SET
