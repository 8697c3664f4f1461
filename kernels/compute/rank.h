// Rank: each row's best tokens, by logit plus scaled Gumbel noise.
#pragma once
#include "compute/functions.h"
#include "compute/tasks.h"

namespace foretree::FORETREE_SET {

class Scores {
 public:
  Scores(const Rank& op, int row)
      : logits_(op.logits + size_t(row) * op.logits_stride),
        noise_(op.noise + size_t(op.noise_rows[row]) * op.noise_stride),
        temperature_(op.temperatures[row]),
        count_(op.vocabulary) {}

  // Rounds the product and then the sum, as the runtime's sampler does.
  FORETREE_INLINE Lanes at(int token) const {
    const Lanes logits = load_some(logits_ + token, count_ - token, -kInfinity);
    return temperature_ == 0 ? logits : logits + splat(temperature_) * load_some(noise_ + token, count_ - token);
  }

 private:
  const float *logits_, *noise_;
  float temperature_;
  int count_;
};

inline void rank_row(const Rank& op, int row) {
  constexpr int kChunk = 8 * kLanes;  // most chunks hold nothing good, and one comparison dismisses them
  const Scores scores(op, row);
  int32_t* tokens = op.tokens + row * op.ranks;
  float best[kMaxRanks];
  for (int i = 0; i < op.ranks; ++i) best[i] = -kInfinity, tokens[i] = 0;
  float total = 0;  // of exp(sharpness * (score - best[0]))
  const auto weight = [&](Lanes score) { return exp((score - splat(best[0])) * splat(op.sharpness)); };

  for (int first = 0; first < op.vocabulary; first += kChunk) {
    const int count = lesser(kChunk, op.vocabulary - first);
    float chunk[kChunk];
    Lanes largest = splat(-kInfinity);
    for (int i = 0; i < count; i += kLanes) {
      const Lanes score = scores.at(first + i);
      store(chunk + i, score);
      largest = max(score, largest);
    }
    const float peak = max_of(largest), previous = best[0];
    for (int i = 0; i < count && peak > best[op.ranks - 1]; ++i) {
      if (!(chunk[i] > best[op.ranks - 1])) continue;
      int place = op.ranks - 1;
      for (; place > 0 && chunk[i] > best[place - 1]; --place) {
        best[place] = best[place - 1], tokens[place] = tokens[place - 1];
      }
      best[place] = chunk[i], tokens[place] = first + i;
    }
    if (!op.chances || (peak - best[0]) * op.sharpness < -24) continue;
    if (previous != best[0]) total *= max_of(weight(splat(previous)));
    Lanes sum = splat(0);
    for (int i = 0; i < count; i += kLanes) sum = sum + weight(load(chunk + i));
    total += sum_of(sum);
  }
  if (op.chances) {
    const Lanes chances = weight(load_some(best, op.ranks)) / splat(greater(total, 1.f));
    store_some(op.chances + row * op.ranks, chances, op.ranks);
  }
}

inline void rank(const Rank& op, const Pool& pool) {
  for_each(pool, op.vocabulary >= 4096, op.rows, [&](int row) { rank_row(op, row); });
}

}  // namespace foretree::FORETREE_SET
