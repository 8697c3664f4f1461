// AMX: eight tiles of up to 16 rows of 64 bytes, beside AVX-512. compute/amx_product.h multiplies with them.
#pragma once
#include <cstring>

#include "simd/zmm.h"

#define FORETREE_AMX

namespace foretree::FORETREE_SET {

constexpr int kTileHeight = 16, kRowRun = 64;
constexpr int int_rows(int /*bits*/) { return 192; }
constexpr bool rotates(int /*bits*/, int /*rows*/) { return false; }
constexpr bool kShortSums = false;
constexpr int weight_offset(int /*bits*/) { return 0; }

struct alignas(64) TileShapes {
  uint8_t palette = 1, reserved[15] = {};
  uint16_t bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
  uint8_t rows[16] = {};
};

#if defined(FORETREE_EMULATE_VNNI)  // for tests: few CPUs have AMX, and a sanitizer cannot see what it reads
inline thread_local TileShapes tile_shapes;
inline thread_local Ints tiles[8][kTileHeight];

inline void configure_tiles(const TileShapes& shapes) { tile_shapes = shapes; }
inline void release_tiles() { tile_shapes = {}; }
template <int Tile>
void zero_tile() {
  std::memset(tiles[Tile], 0, sizeof tiles[Tile]);
}
template <int Tile>
void load_tile(const void* from, intptr_t stride) {
  for (int r = 0; r < tile_shapes.rows[Tile]; ++r) std::memcpy(&tiles[Tile][r], (const char*)from + r * stride, 64);
}
template <int Tile>
void store_tile(void* to, intptr_t stride) {
  for (int r = 0; r < tile_shapes.rows[Tile]; ++r) std::memcpy((char*)to + r * stride, &tiles[Tile][r], 64);
}
template <int Sums, int Inputs, int Weights>
void dot_tiles() {
  for (int r = 0; r < tile_shapes.rows[Sums]; ++r) {
    for (int i = 0; i < kRowRun; ++i) {
      const Ints weights = (Ints)((Words)tiles[Weights][i / 4] << (24 - i % 4 * 8)) >> 24;
      tiles[Sums][r] += weights * int32_t(reinterpret_cast<const int8_t*>(&tiles[Inputs][r])[i]);
    }
  }
}
#else
// GCC's intrinsics do not tell the compiler what memory they touch.
inline void configure_tiles(const TileShapes& shapes) { asm volatile("ldtilecfg %0" : : "m"(shapes)); }
inline void release_tiles() { asm volatile("tilerelease"); }
template <int Tile>
inline void zero_tile() {
  asm volatile("tilezero %%tmm%c0" : : "i"(Tile));
}
template <int Tile>
inline void load_tile(const void* from, intptr_t stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(Tile) : "memory");
}
template <int Tile>
inline void store_tile(void* to, intptr_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(to), "r"(stride), "i"(Tile) : "memory");
}
template <int Sums, int Inputs, int Weights>
inline void dot_tiles() {
  asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Inputs), "i"(Weights));
}
#endif

}  // namespace foretree::FORETREE_SET
