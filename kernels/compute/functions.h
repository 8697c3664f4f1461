// Elementary functions. The C library's differ from one system to the next, and these must not.
#pragma once
#include <initializer_list>

#include "simd/lanes.h"

namespace foretree::FORETREE_SET {

constexpr float kLn2High = 0x1.63p-1f, kLn2Low = float(0.6931471805599453 - 0x1.63p-1);

// Exactly 0 below -80, which masks a key and keeps slow subnormals out of later products.
FORETREE_INLINE Lanes exp(Lanes argument) {
  const Lanes x = clamp(argument, 81);
  const Lanes shifted = fma(x, splat(1.44269504f), splat(kRounder));
  const Lanes twos = shifted - splat(kRounder);
  const Lanes rest = fma(twos, splat(-kLn2Low), fma(twos, splat(-kLn2High), x));
  Lanes series = splat(1.f / 720);
  for (float term : {1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f}) series = fma(series, rest, splat(term));
  return map(
      [](Floats at, Floats mantissa, Floats exponent) {
        return at < -80.f ? Floats{} : bits_as<Floats>(bits_as<Words>(mantissa) + (bits_as<Words>(exponent) << 23));
      },
      x, series, shifted);
}

// For positive, normal arguments.
FORETREE_INLINE Lanes log(Lanes argument) {
  return map(
      [](Floats x) {
        const Ints twos = (bits_as<Ints>(x) - bits_as<int32_t>(0.70710678f)) >> 23;
        const Floats mantissa = bits_as<Floats>(bits_as<Ints>(x) - twos * (1 << 23));
        const Floats ratio = (mantissa - 1.f) / (mantissa + 1.f);  // log(mantissa) = 2 atanh(ratio)
        Floats series = broadcast<Floats>(2.f / 9);
        for (float term : {2.f / 7, 2.f / 5, 2.f / 3, 2.f}) {
          series = fused(series, ratio * ratio, broadcast<Floats>(term));
        }
        return fused(to_floats(twos), broadcast<Floats>(0.69314718f), series * ratio);
      },
      argument);
}

FORETREE_INLINE Lanes sigmoid(Lanes x) { return splat(1) / (splat(1) + exp(splat(0) - x)); }

// log(1 + exp(x)). The second term gives back what the sum with 1 rounded away.
FORETREE_INLINE Lanes softplus(Lanes x) {
  const Lanes small = exp(splat(0) - abs(x)), sum = splat(1) + small;
  return max(x, splat(0)) + (log(sum) + (small - (sum - splat(1))) / sum);
}

FORETREE_INLINE Lanes silu(Lanes x) { return x / (splat(1) + exp(splat(0) - x)); }

// The tanh form, written as x times a sigmoid.
FORETREE_INLINE Lanes gelu(Lanes x) {
  const Lanes inner = fma(x * x, splat(-0.07135481627f), splat(-1.595769122f)) * x;
  return x / (splat(1) + exp(inner));
}

// The erf form, within 2e-7 * |x| (Abramowitz and Stegun, 7.1.26).
FORETREE_INLINE Lanes exact_gelu(Lanes x) {
  const Lanes t = splat(1) / fma(abs(x), splat(0.3275911f * 0.70710678f), splat(1));
  Lanes series = splat(1.061405429f);
  for (float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) series = fma(series, t, splat(term));
  return fma(abs(x) * splat(-0.5f), series * t * exp(x * x * splat(-0.5f)), max(x, splat(0)));
}

// cap * tanh(x / cap). A NaN stays one, although exp would hide it.
FORETREE_INLINE Lanes soft_cap(Lanes x, float cap) {
  const Lanes power = exp(x * splat(2 / cap));
  const Lanes capped = (power - splat(1)) / (power + splat(1)) * splat(cap);
  return map([](Floats given, Floats result) { return given == given ? result : given; }, x, capped);
}

template <int Distance>
FORETREE_INLINE Lanes butterfly(Lanes x) {
  float signs[kLanes];
  FORETREE_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) signs[lane] = lane & Distance ? -1.f : 1.f;
  return fma(x, load(signs), exchange<Distance>(x));
}

// The Walsh-Hadamard transform of Count * 16 numbers, not normalised.
template <int Count>
FORETREE_INLINE void hadamard(Lanes (&x)[Count]) {
  FORETREE_UNROLL
  for (int i = 0; i < Count; ++i) x[i] = butterfly<8>(butterfly<4>(butterfly<2>(butterfly<1>(x[i]))));
  FORETREE_UNROLL
  for (int distance = 1; distance < Count; distance *= 2) {
    FORETREE_UNROLL
    for (int i = 0; i < Count; ++i) {
      if (i & distance) continue;
      const Lanes low = x[i], high = x[i | distance];
      x[i] = low + high;
      x[i | distance] = low - high;
    }
  }
}

// Calls `function` with the number of Lanes in a group as a compile-time constant.
template <class Function>
FORETREE_INLINE void with_group(int group, Function function) {
  if (group == 128) return function(std::integral_constant<int, 8>{});
  if (group == 64) return function(std::integral_constant<int, 4>{});
  function(std::integral_constant<int, 2>{});
}

}  // namespace foretree::FORETREE_SET
