// Noise: one position's Gumbel noise for every token. It fixes the text of every seed, so it must never change.
//
// Philox4x32-10 (Salmon et al., 2011) is keyed by the seed. Token v takes word v / 16 % 4 of the
// counter (v / 64 * 16 + v % 16, 0, position's low word, position's high word).
#pragma once
#include "compute/functions.h"
#include "kernels.h"

namespace foretree::FORETREE_SET {

using PhiloxState = uint32_t[4][kLanes];

// Plain loops over lanes, which compilers turn into widening vector multiplies.
inline void philox(PhiloxState& x, uint64_t key) {
  uint32_t low_key = uint32_t(key), high_key = uint32_t(key >> 32);
  for (int round = 0; round < 10; ++round, low_key += 0x9E3779B9u, high_key += 0xBB67AE85u) {
    _Pragma("GCC unroll 1") for (int lane = 0; lane < kLanes; ++lane) {
      const uint64_t first = uint64_t(0xD2511F53u) * x[0][lane], second = uint64_t(0xCD9E8D57u) * x[2][lane];
      x[0][lane] = uint32_t(second >> 32) ^ x[1][lane] ^ low_key;
      x[1][lane] = uint32_t(second);
      x[2][lane] = uint32_t(first >> 32) ^ x[3][lane] ^ high_key;
      x[3][lane] = uint32_t(first);
    }
  }
}

// -log(-log(1 - v)) for v = (top 31 bits + 0.5) / 2^31. Large noise comes from small v, where floats are dense.
FORETREE_INLINE Lanes gumbel(const uint32_t* random) {
  Lanes top;
  for (int p = 0; p < kParts; ++p) top.part[p] = to_floats(bits_as<Ints>(read<Words>(random + p * kWidth) >> 1));
  const Lanes v = min((top + splat(0.5f)) * splat(0x1p-31f), splat(1 - 0x1p-24f));
  const Lanes rest = splat(1) - v;
  const Lanes lost = v - (splat(1) - rest);  // in rounding `rest`
  return splat(0) - log(lost / rest - log(rest));
}

inline void noise(const Noise& op) {
  for (int first = 0; first < op.vocabulary; first += 4 * kLanes) {
    PhiloxState state;
    for (int lane = 0; lane < kLanes; ++lane) {
      state[0][lane] = first / 4 + lane;
      state[1][lane] = 0;
      state[2][lane] = uint32_t(op.position);
      state[3][lane] = uint32_t(op.position >> 32);
    }
    philox(state, op.seed);
    for (int word = 0, at = first; word < 4 && at < op.vocabulary; ++word, at += kLanes) {
      store_some(op.output + at, gumbel(state[word]), op.vocabulary - at);
    }
  }
}

}  // namespace foretree::FORETREE_SET
