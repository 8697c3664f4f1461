// A causal depthwise convolution over a tree: a row's taps are its last ancestors, and before those the committed tail.
#pragma once
#include "compute/functions.h"
#include "compute/tasks.h"

namespace foretree::FORETREE_SET {

inline float* tail_of(const Convolution& op, int sequence, int index) {
  return op.tail + (size_t(sequence) * (op.taps - 1) + index) * op.channels;
}
inline float* stashed(const Convolution& op, int sequence, int slot) {
  return op.stash + (size_t(sequence) * op.trees.span + slot) * op.channels;
}

// Shifts the accepted inputs into each tail.
inline void replay_inputs(const Convolution& op, int first, int end) {
  const Trees& trees = op.trees;
  for (int sequence = 0; sequence < trees.count; ++sequence) {
    const int accepted = trees.replay_counts[sequence], kept = op.taps - 1;
    for (int index = 0; accepted && index < kept; ++index) {
      const int step = accepted + index - kept;
      const float* from = step < 0 ? tail_of(op, sequence, accepted + index)
                                   : stashed(op, sequence, trees.replay[size_t(sequence) * trees.span + step]);
      std::memcpy(tail_of(op, sequence, index) + first, from + first, (end - first) * sizeof(float));
    }
  }
}

inline void convolve_row(const Convolution op, int row, int first, int end) {
  const Trees& trees = op.trees;
  const int sequence = trees.sequences[row], channels = op.channels;
  const float *input = op.input + size_t(row) * op.input_stride, *taps[kMaxTaps];
  float *own = stashed(op, sequence, trees.slot_of(row)), *output = op.output + size_t(row) * channels;
  for (int tap = op.taps - 1, slot = trees.slot_of(row), left = op.taps - 1; tap >= 0; --tap) {
    taps[tap] = slot < 0 ? tail_of(op, sequence, --left) : stashed(op, sequence, slot);
    slot = trees.before(row, slot);
  }
  const auto convolve_lanes = [&](int c, int count) __attribute__((always_inline)) {
    Lanes x = load_some(input + c, count), sum = op.bias ? load_some(op.bias + c, count) : splat(0);
    if (op.gated) x = x * load_some(input + 2 * channels + c, count);
    store_some(own + c, x, count);
    for (int tap = 0; tap < op.taps; ++tap) {
      sum = fma(load_some(op.weights + size_t(tap) * channels + c, count), load_some(taps[tap] + c, count), sum);
    }
    store_some(output + c, op.gated ? sum * load_some(input + channels + c, count) : silu(sum), count);
  };
  int c = first;
  for (; c + kLanes <= end; c += kLanes) {
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(own + c) + channels * sizeof(float)),
                       1);
    convolve_lanes(c, kLanes);
  }
  if (c < end) convolve_lanes(c, end - c);
}

inline void convolve(const Convolution& op, const Pool& pool) {
  const Pieces tasks(divide_up(op.channels, kLanes), 64);
  for_each(pool, true, tasks.pieces, [&](int task) {
    const int first = tasks.start(task) * kLanes, end = lesser(op.channels, tasks.start(task + 1) * kLanes);
    replay_inputs(op, first, end);
    for (int row = 0; row < op.trees.rows; ++row) convolve_row(op, row, first, end);
  });
}

}  // namespace foretree::FORETREE_SET
