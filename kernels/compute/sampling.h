// Sampling with filters, penalties and log-probabilities. runtime/sampling/reference.py defines what they compute.
//
// Most of a vocabulary is very unlikely. One pass finds each chunk's highest logit, and the others skip by that.
#pragma once
#include <algorithm>

#include "compute/functions.h"
#include "compute/tasks.h"

namespace foretree::FORETREE_SET {

struct Ranked {
  float logit;
  int32_t token;
  bool operator<(Ranked other) const { return logit > other.logit || (logit == other.logit && token < other.token); }
};

class ChunkedLogits {
 public:
  static constexpr int kChunk = 8 * kLanes;

  ChunkedLogits(const float* logits, int count)
      : logits_(logits),
        count_(count),
        chunks_(divide_up(count, kChunk)),
        peaks_(static_cast<float*>(scratch(Scratch::kShared, chunks_ * sizeof(float)))) {
    Lanes negatives = splat(0);  // their sum is NaN only if a logit is
    for (int chunk = 0; chunk < chunks_; ++chunk) {
      Lanes largest = splat(-kInfinity), own = splat(0);
      for (int token = chunk * kChunk; token < end_of(chunk); token += kLanes) {
        const Lanes x = at(token);
        largest = max(x, largest), own = own + min(splat(0), x);
      }
      peaks_[chunk] = max_of(largest), peak_ = greater(peaks_[chunk], peak_), negatives = negatives + own;
    }
    has_nan_ = __builtin_isnan(sum_of(negatives));
  }

  float peak() const { return peak_; }
  bool can_choose() const { return !has_nan_ && __builtin_isfinite(peak_); }

  int first_peak() const {
    int chunk = 0;
    while (peaks_[chunk] != peak_) ++chunk;
    int token = chunk * kChunk;
    while (logits_[token] != peak_) ++token;
    return token;
  }

  // Calls visit(first token, logits) for all runs of 16 that may hold a logit of `floor` or more. It may rise
  // meanwhile.
  template <class Visit>
  FORETREE_INLINE void from(const float& floor, Visit visit) const {
    for (int chunk = 0; chunk < chunks_; ++chunk) {
      if (peaks_[chunk] < floor) continue;
      for (int token = chunk * kChunk; token < end_of(chunk); token += kLanes) visit(token, at(token));
    }
  }

  // The `count` highest logits, as a heap with the lowest in front.
  Ranked* highest(int count) const {
    auto* heap = static_cast<Ranked*>(scratch(Scratch::kTask, count * sizeof(Ranked)));
    for (int token = 0; token < count; ++token) heap[token] = {greater(logits_[token], -kInfinity), token};
    std::make_heap(heap, heap + count);
    from(heap->logit, [&](int first, Lanes logits) {
      if (!(max_of(logits) > heap->logit)) return;
      for (int token = greater(first, count); token < lesser(first + kLanes, count_); ++token) {
        if (!(logits_[token] > heap->logit)) continue;
        std::pop_heap(heap, heap + count);
        heap[count - 1] = {logits_[token], token};
        std::push_heap(heap, heap + count);
      }
    });
    return heap;
  }

  // The sum of exp((logit - peak) / temperature) over the tokens that rank before `bound`.
  double mass_before(Ranked bound, double temperature) const {
    constexpr double kNegligible = -32;  // a million such weights add up to less than fp32 resolves
    const Lanes sharpness = splat(float(lesser(1 / temperature, 0x1p127)));
    const float floor = greater(bound.logit, float(peak_ + kNegligible * temperature));
    Lanes sum = splat(0);
    double total = 0;
    int runs = 0;
    from(floor, [&](int first, Lanes logits) {
      sum = sum + exp((before(bound, first, logits, logits) - splat(peak_)) * sharpness);
      if (++runs % 16 == 0) total += sum_of(sum), sum = splat(0);
    });
    return total + sum_of(sum);
  }

  // `values` for the tokens that rank before `bound`, and minus infinity for the others.
  static FORETREE_INLINE Lanes before(Ranked bound, int first, Lanes logits, Lanes values) {
    for (int p = 0; p < kParts; ++p) {
      const Floats own = logits.part[p];
      const auto earlier = lane_numbers() + (first + p * kWidth) < bound.token;
      values.part[p] =
          (own > bound.logit) | ((own == bound.logit) & earlier) ? values.part[p] : broadcast<Floats>(-kInfinity);
    }
    return values;
  }

 private:
  int end_of(int chunk) const { return lesser((chunk + 1) * kChunk, count_); }
  FORETREE_INLINE Lanes at(int token) const { return load_some(logits_ + token, count_ - token, -kInfinity); }

  const float* logits_;
  int count_, chunks_;
  float* peaks_;
  float peak_ = -kInfinity;
  bool has_nan_;
};

// Among the tokens that rank before `bound`. Rounds the product and then the sum, as Rank does.
inline Ranked best_noisy_before(const Sample& op, const ChunkedLogits& chunked, Ranked bound) {
  Ranked best = {-kInfinity, 0};
  chunked.from(bound.logit, [&](int first, Lanes logits) {
    const Lanes noisy = logits + splat(float(op.temperature)) * load_some(op.noise + first, op.vocabulary - first);
    const Lanes allowed = ChunkedLogits::before(bound, first, logits, noisy);
    if (!(max_of(allowed) > best.logit)) return;
    float scores[kLanes];
    store(scores, allowed);
    for (int lane = 0; lane < lesser(kLanes, op.vocabulary - first); ++lane) {
      if (scores[lane] > best.logit) best = {scores[lane], first + lane};
    }
  });
  return {op.logits[best.token], best.token};
}

// The lowest logit whose weight, as the reference computes it, reaches min_p.
inline float min_p_floor(const Sample& op, float peak) {
  const int twos = op.min_p < 0x1p-100 ? 100 : 0;  // so that fp32 holds it
  const float scaled = float(greater(twos ? op.min_p * 0x1p100 : op.min_p, 0x1p-100));
  return lesser(peak, float(peak + op.temperature * (max_of(log(splat(scaled))) - twos * 0.6931471805599453)));
}

// Every filter keeps the tokens that rank before some bound. So nothing is sorted: the best noisy token is tried,
// and if top_p cuts it off, it becomes the bound. Each try leaves about half of the excess.
inline int32_t sample(const Sample& op) {
  const ChunkedLogits logits(op.logits, op.vocabulary);
  if (!logits.can_choose()) return -1;
  if (op.temperature == 0) return logits.first_peak();
  Ranked bound = {-kInfinity, op.vocabulary};
  if (op.top_k > 0 && op.top_k < op.vocabulary) bound.logit = logits.highest(op.top_k)->logit;
  const double nucleus = op.top_p < 1 ? op.top_p * logits.mass_before(bound, op.temperature) : 0;
  if (op.min_p > 0) bound.logit = greater(bound.logit, min_p_floor(op, logits.peak()));
  for (;;) {
    const Ranked choice = best_noisy_before(op, logits, bound);
    if (op.top_p >= 1 || !(choice < bound)) return choice.token;  // the latter only if the noise is not finite
    const double ahead = logits.mass_before(choice, op.temperature);
    if (ahead < nucleus || ahead == 0) return choice.token;
    bound = choice;
  }
}

inline void penalize(const Penalize& op) {
  for (int i = 0; i < op.size; ++i) {
    float& logit = op.logits[op.tokens[i]];
    logit = logit > 0 ? logit / op.repetition : logit * op.repetition;
    if (op.counts[i]) logit -= op.frequency * float(op.counts[i]) + op.presence;
  }
}

inline float log_sum_exp(const float* logits, int vocabulary) {
  const ChunkedLogits chunked(logits, vocabulary);
  return max_of(log(splat(float(chunked.mass_before({-kInfinity, 0}, 1))))) + chunked.peak();
}

inline void likeliest(const float* logits, int vocabulary, int count, int32_t* tokens) {
  if (count == 0) return;
  Ranked* heap = ChunkedLogits(logits, vocabulary).highest(count);
  std::sort_heap(heap, heap + count);
  for (int i = 0; i < count; ++i) tokens[i] = heap[i].token;
}

}  // namespace foretree::FORETREE_SET
