// Arm NEON with the dot-product extension. simd/lanes.h lists what an instruction set provides.
#pragma once
#include "simd/sdot.h"

namespace foretree::FORETREE_SET {

constexpr int kRowRun = 32;

}  // namespace foretree::FORETREE_SET
