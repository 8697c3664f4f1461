// Gated DeltaNet and Mamba2 over a tree. With S [key, value] a head's state before a token:
//
//     d = beta (v - a k'S)  or  t v        o = a q'S + (q.k) d        S <- a S + k d'
//
// Prefill, decoding, a tree's rows and the replay of accepted ones all go through `updated`, so their bits agree.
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
  alignas(64) float by_key[kPanel], by_query[kPanel];  // k'S and q'S
};

FORETREE_INLINE Lanes updated(Lanes state, Lanes decay, Lanes key, Lanes change) {
  return fma(key, change, decay * state);
}

// Inlined, as must be all that only call it: GCC drops the call of a function that only prefetches.
FORETREE_INLINE void fetch(const float* first, int count) {
  for (int i = 0; i < count; i += kLanes) __builtin_prefetch(first + i);
}

// Spreads the fetching of the next strip over some sweeps of this one. Asking for a line twice is not free.
class NextStrip {
 public:
  NextStrip(const float* start, int sweeps)
      : address_(reinterpret_cast<uintptr_t>(start)),
        skipped_((1 << (31 - __builtin_clz(sweeps))) - 1),
        pace_(divide_up(128 * (skipped_ + 1), sweeps)) {}
  FORETREE_INLINE void at_key(int key) {
    if (key & skipped_) return;
    for (const uintptr_t line : {address_, address_ + 64})
      __builtin_prefetch(reinterpret_cast<const void*>(line), 0, 2);
    address_ += pace_;
  }

 private:
  uintptr_t address_;
  int skipped_, pace_;
};

// Over a strip of 32 columns.
template <bool Updates, bool Probes, bool Corrects>
__attribute__((noinline)) void sweep(const float* from, float* to, int keys, const Update& update, Probe& probe,
                                     NextStrip& next_strip) {
  const float *update_key = update.key, *probe_key = probe.key, *probe_query = probe.query;
  const Lanes decay = splat(update.decay);
  NextStrip ahead = next_strip;
  const Lanes low_change = Updates ? load(update.change) : splat(0);
  const Lanes high_change = Updates ? load(update.change + kLanes) : splat(0);
  Lanes low_by_key = splat(0), high_by_key = splat(0), low_by_query = splat(0), high_by_query = splat(0);
  for (int i = 0; i < keys; ++i, from += kPanel, to += kPanel) {
    ahead.at_key(i);
    Lanes low = load(from), high = load(from + kLanes);
    if constexpr (Updates) {
      const Lanes key = splat(update_key[i]);
      low = updated(low, decay, key, low_change), high = updated(high, decay, key, high_change);
      store(to, low), store(to + kLanes, high);
    }
    if constexpr (Probes && Corrects) {
      const Lanes key = splat(probe_key[i]);
      low_by_key = fma(key, low, low_by_key), high_by_key = fma(key, high, high_by_key);
    }
    if constexpr (Probes) {
      const Lanes query = splat(probe_query[i]);
      low_by_query = fma(query, low, low_by_query), high_by_query = fma(query, high, high_by_query);
    }
  }
  next_strip = ahead;
  store(probe.by_key, low_by_key), store(probe.by_key + kLanes, high_by_key);
  store(probe.by_query, low_by_query), store(probe.by_query + kLanes, high_by_query);
}

// Updates that no row reads in between. Some keys' part of a strip stays in registers through all of them.
template <int Keys>
FORETREE_INLINE void replay_keys(float* strip, int first, const Update* updates, int count, int column) {
  Lanes state[Keys][2];
  FORETREE_UNROLL
  for (int i = 0; i < 2 * Keys; ++i) state[i / 2][i % 2] = load(strip + first * kPanel + i * kLanes);
  for (const Update* update = updates; update < updates + count; ++update) {
    const Lanes decay = splat(update->decay);
    const Lanes low = load(update->change + column), high = load(update->change + column + kLanes);
    FORETREE_UNROLL
    for (int i = 0; i < Keys; ++i) {
      const Lanes key = splat(update->key[first + i]);
      state[i][0] = updated(state[i][0], decay, key, low), state[i][1] = updated(state[i][1], decay, key, high);
    }
  }
  FORETREE_UNROLL
  for (int i = 0; i < 2 * Keys; ++i) store(strip + first * kPanel + i * kLanes, state[i / 2][i % 2]);
}

__attribute__((noinline)) inline void replay(float* strip, int keys, const Update* updates, int count, int column,
                                             NextStrip& ahead) {
  constexpr int kKeys = kWidth == 16 ? 8 : 2;
  int key = 0;
  for (; key + kKeys <= keys; key += kKeys) {
    for (int i = 0; i < kKeys; ++i) ahead.at_key(key + i);
    replay_keys<kKeys>(strip, key, updates, count, column);
  }
  for (; key < keys; ++key) replay_keys<1>(strip, key, updates, count, column);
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
    Update replayed[kMaxSpan];
    for (int step = 0; step < walk_.replayed; ++step) {
      fetch(stashed_change(walk_.replay[step]), op_.stash_stride);
      replayed[step] = stashed_update(walk_.replay[step]);
    }
    for_own_rows([&](int row) { prepare(row); });
    for (int strip = 0; strip < strips_; ++strip) run_strip(strip, replayed);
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
  Update stashed_update(int slot) const {
    return {stashed_key(slot)[op_.key_size], stashed_key(slot), stashed_change(slot)};
  }
  const float* values_of(int row) const {
    return input_of(row) + 2 * op_.key_heads * op_.key_size + head_ * op_.value_size;
  }
  float* output_of(int row) const { return op_.output + (size_t(row) * op_.heads + head_) * op_.value_size; }

  void prepare(int row) const {
    const int size = op_.key_size;
    const float* query = input_of(row) + head_ / (op_.heads / op_.key_heads) * size;
    if (row + 1 < op_.trees.rows) {
      const float* next = query + (input_of(1) - input_of(0));
      fetch(next, size), fetch(next + op_.key_heads * size, size);
    }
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

  void run_strip(int strip, const Update* replayed) const {
    float* committed = op_.state + ((size_t(sequence_) * op_.heads + head_) * strips_ + strip) * strip_size_;
    const auto state = [&](int copy) { return copy ? copies_ + (copy - 1) * strip_size_ : committed; };
    const int keys = op_.key_size, column = strip * kPanel;
    NextStrip ahead(committed + strip_size_, walk_.count + (walk_.replayed > 0));
    if (walk_.replayed) replay(committed, keys, replayed, walk_.replayed, column, ahead);
    for (const Sweep* step = walk_.sweeps; step < walk_.sweeps + walk_.count; ++step) {
      Update update = {};
      Probe probe;
      if (step->slot >= 0) {
        update = step->row < 0 ? stashed_update(step->slot)
                               : Update{number(step->row, kDecay), key_of(step->row), stashed_change(step->slot)};
        update.change += column;
      }
      const bool probes = step->probe >= 0;
      probe.key = probes ? key_of(step->probe) : nullptr, probe.query = probes ? query_of(step->probe) : nullptr;
      if (probes) fetch_for(step->probe, strip);
      const auto run = !probes          ? sweep<true, false, false>
                       : step->slot < 0 ? sweep<false, true, Corrects>
                                        : sweep<true, true, Corrects>;
      run(state(step->from), state(step->to), keys, update, probe, ahead);
      if (probes) finish(step->probe, strip, probe);
    }
  }

  // What `finish` will touch, and a share of the place for the row's key.
  FORETREE_INLINE void fetch_for(int row, int strip) const {
    const int column = strip * kPanel, slot = op_.trees.slot_of(row), count = lesser(kPanel, op_.value_size - column);
    fetch(values_of(row) + column, count), fetch(output_of(row) + column, count);
    fetch(stashed_change(slot) + column, kPanel);
    if (row + 1 < op_.trees.rows) fetch(key_of(row + 1) - kLanes, row_size_);
    for (int i = strip * kLanes; i <= op_.key_size; i += strips_ * kLanes) fetch(stashed_key(slot) + i, 1);
  }

  void finish(int row, int strip, const Probe& probe) const {
    const int size = op_.value_size;
    const float* values = values_of(row);
    float* output = output_of(row);
    const Lanes decay = splat(number(row, kDecay));
    for (int half = 0, at = strip * kPanel; half < 2; ++half, at += kLanes) {
      const Lanes value = load_some(values + lesser(at, size), size - at);
      const Lanes change =
          (Corrects ? value - decay * load(probe.by_key + half * kLanes) : value) * splat(number(row, kRate));
      store(stashed_change(op_.trees.slot_of(row)) + at, change);
      Lanes result = fma(splat(number(row, kOverlap)), change, decay * load(probe.by_query + half * kLanes));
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
