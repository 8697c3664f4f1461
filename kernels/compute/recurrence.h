// Gated DeltaNet and Mamba2 over a tree. With S [key, value] a head's state before a token:
//
//     d = beta (v - a k'S)  or  t v        o = a q'S + (q.k) d        S <- a S + k d'
//
// Prefill, decoding, a tree's rows and the replay of accepted ones all go through `sweep`, so their bits agree.
// A column of S is a lane, and keys are added in order, so the width of a register does not matter either.
#pragma once
#include "compute/functions.h"
#include "compute/tasks.h"
#include "compute/tree_walk.h"

namespace foretree::FORETREE_SET {

struct Update {
  float decay;
  const float *key, *change;
};
struct Probe {
  const float *key, *query;
  PanelRow by_key, by_query;  // k'S and q'S
};

// Over a strip of 32 columns. It fetches the next strip meanwhile, by `pace` bytes twice for each key.
template <bool Updates, bool Probes, bool Corrects>
__attribute__((noinline)) void sweep(const float* from, float* to, int keys, const Update update, Probe& probe,
                                     uintptr_t ahead, int pace) {
  const float *probe_key = probe.key, *probe_query = probe.query;
  Lanes change[2] = {}, by_key[2] = {}, by_query[2] = {};
  if constexpr (Updates) change[0] = load(update.change), change[1] = load(update.change + kLanes);
  for (int i = 0; i < keys; ++i, from += kPanel, to += kPanel) {
    FORETREE_UNROLL
    for (int half = 0; half < 2; ++half, ahead += pace) {
      __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 2);
      Lanes state = load(from + half * kLanes);
      if constexpr (Updates) {
        state = fma(splat(update.key[i]), change[half], splat(update.decay) * state);
        store(to + half * kLanes, state);
      }
      if constexpr (Probes && Corrects) by_key[half] = fma(splat(probe_key[i]), state, by_key[half]);
      if constexpr (Probes) by_query[half] = fma(splat(probe_query[i]), state, by_query[half]);
    }
  }
  for (int half = 0; Probes && half < 2; ++half)
    probe.by_key[half] = by_key[half], probe.by_query[half] = by_query[half];
}

inline float dot(const float* a, const float* b, int count) {
  Lanes sum = splat(0);
  for (int i = 0; i < count; i += kLanes) sum = fma(load_some(a + i, count - i), load_some(b + i, count - i), sum);
  return sum_of(sum);
}

// One head of one sequence.
template <bool Corrects>
class HeadRecurrence {
 public:
  HeadRecurrence(const Recurrence& op, int sequence, int head, const TreeWalk& walk)
      : op_(op),
        sequence_(sequence),
        head_(head),
        walk_(walk),
        strips_(divide_up(op.value_size, kPanel)),
        strip_size_(size_t(op.key_size) * kPanel),
        row_size_(2 * divide_up(op.key_size, kLanes) * kLanes + kLanes) {
    const size_t floats = (walk.copies - 1) * strip_size_ + size_t(op.trees.rows) * row_size_;
    copies_ = static_cast<float*>(scratch(Scratch::kTask, floats * sizeof(float)));
    rows_ = copies_ + (walk.copies - 1) * strip_size_;
  }

  // Keys and decays are stashed last, since the replay reads the earlier ones in their places.
  void run() const {
    for_own_rows([&](int row) { prepare(row); });
    for (int strip = 0; strip < strips_; ++strip) run_strip(strip);
    for_own_rows([&](int row) {
      float* key = stashed_key(op_.trees.slot_of(row));
      std::memcpy(key, key_of(row), op_.key_size * sizeof(float));
      key[op_.key_size] = number(row, kDecay);
    });
  }

 private:
  enum Number { kDecay, kRate, kOverlap };  // a; beta or t; q.k

  template <class Work>
  void for_own_rows(Work work) const {
    for (int row = 0; row < op_.trees.rows; ++row) {
      if (op_.trees.sequences[row] == sequence_) work(row);
    }
  }
  float* key_of(int row) const { return rows_ + size_t(row) * row_size_ + kLanes; }
  float* query_of(int row) const { return key_of(row) + (row_size_ - kLanes) / 2; }
  float& number(int row, Number which) const { return rows_[size_t(row) * row_size_ + which]; }
  const float* input_of(int row) const {
    return op_.input + size_t(row) * (2 * op_.key_heads * op_.key_size + op_.heads * op_.value_size);
  }
  // A stashed update is d, k and a.
  float* stashed_change(int slot) const {
    return op_.stash + ((size_t(sequence_) * op_.heads + head_) * op_.trees.span + slot) * op_.stash_stride;
  }
  float* stashed_key(int slot) const { return stashed_change(slot) + strips_ * kPanel; }

  void prepare(int row) const {
    const int size = op_.key_size;
    const float* query = input_of(row) + head_ / (op_.heads / op_.key_heads) * size;
    const auto copy = [&](const float* from, float* to, float length) {
      const float factor = Corrects ? length / __builtin_sqrtf(dot(from, from, size) + 1e-6f) : 1;
      for (int i = 0; i < size; i += kLanes) store(to + i, load_some(from + i, size - i) * splat(factor));
    };
    copy(query, query_of(row), 1 / __builtin_sqrtf(float(size)));
    copy(query + op_.key_heads * size, key_of(row), 1);
    const float* gates = op_.gates + size_t(row) * op_.heads * (1 + Corrects) + head_;
    const Lanes step = softplus(splat(gates[0] + op_.constants[op_.heads + head_]));
    const float decay = first_lane(exp(step * splat(op_.constants[head_])));
    number(row, kDecay) = decay < 0x1p-60f ? 0 : decay;  // or its products would be slow subnormals
    number(row, kRate) = first_lane(Corrects ? sigmoid(splat(gates[op_.heads])) : step);
    number(row, kOverlap) = dot(query_of(row), key_of(row), size);
  }

  void run_strip(int strip) const {
    float* committed = op_.state + ((size_t(sequence_) * op_.heads + head_) * strips_ + strip) * strip_size_;
    const auto state = [&](int copy) { return copy ? copies_ + (copy - 1) * strip_size_ : committed; };
    const int keys = op_.key_size, pace = divide_up(64, walk_.count);
    auto ahead = reinterpret_cast<uintptr_t>(committed + strip_size_);
    for (const Sweep* step = walk_.sweeps; step < walk_.sweeps + walk_.count; ++step, ahead += 2 * keys * pace) {
      Update update = {};
      Probe probe;
      if (step->slot >= 0) {
        const float* key = step->row < 0 ? stashed_key(step->slot) : key_of(step->row);
        update = {step->row < 0 ? key[keys] : number(step->row, kDecay), key,
                  stashed_change(step->slot) + strip * kPanel};
      }
      const bool probes = step->probe >= 0;
      probe.key = probes ? key_of(step->probe) : nullptr, probe.query = probes ? query_of(step->probe) : nullptr;
      const auto run = !probes          ? sweep<true, false, false>
                       : step->slot < 0 ? sweep<false, true, Corrects>
                                        : sweep<true, true, Corrects>;
      run(state(step->from), state(step->to), keys, update, probe, ahead, pace);
      if (probes) finish(step->probe, strip, probe);
    }
  }

  void finish(int row, int strip, const Probe& probe) const {
    const int size = op_.value_size;
    const float* values = input_of(row) + 2 * op_.key_heads * op_.key_size + head_ * size;
    float* output = op_.output + (size_t(row) * op_.heads + head_) * size;
    const Lanes decay = splat(number(row, kDecay));
    for (int half = 0, at = strip * kPanel; half < 2; ++half, at += kLanes) {
      const Lanes value = load_some(values + lesser(at, size), size - at);
      const Lanes change = (Corrects ? value - decay * probe.by_key[half] : value) * splat(number(row, kRate));
      store(stashed_change(op_.trees.slot_of(row)) + at, change);
      Lanes result = fma(splat(number(row, kOverlap)), change, decay * probe.by_query[half]);
      if (!Corrects) result = fma(splat(op_.constants[2 * op_.heads + head_]), value, result);
      store_some(output + lesser(at, size), result, size - at);
    }
  }

  const Recurrence& op_;
  int sequence_, head_;
  const TreeWalk& walk_;
  int strips_;
  size_t strip_size_;
  int row_size_;
  float *copies_, *rows_;
};

inline void recur(const Recurrence& op, const Pool& pool) {
  auto* room = static_cast<Sweep*>(scratch(Scratch::kShared, TreeWalk::most_sweeps(op.trees) * sizeof(Sweep)));
  for (int sequence = 0; sequence < op.trees.count; ++sequence) {
    const TreeWalk walk(op.trees, sequence, room);
    for_each(pool, true, walk.count ? op.heads : 0, [&](int head) {
      if (op.corrects) return HeadRecurrence<true>(op, sequence, head, walk).run();
      HeadRecurrence<false>(op, sequence, head, walk).run();
    });
  }
}

}  // namespace foretree::FORETREE_SET
