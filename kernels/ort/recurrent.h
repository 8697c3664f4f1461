// The operators over recurrent state. Each first replays the accepted rows of earlier passes, from its stash.
#pragma once
#include "ort/operands.h"

namespace foretree::ort {

// Reads two inputs: the slots to replay, and their counts.
inline Trees next_replay(Call& call, int sequences, int span) {
  require(span <= kMaxSpan, "the stash is too long");
  Trees trees = {};
  const Tensor replay = call.next({sequences, span}, "the replay"),
               counts = call.next({sequences}, "the replay's counts");
  trees.count = sequences, trees.span = span, trees.replay = replay.as<int32_t>();
  trees.replay_counts = indices(counts, sequences, span + 1, "a replay's count is out of range");
  for (int sequence = 0; sequence < sequences; ++sequence) {
    indices(trees.replay + size_t(sequence) * span, trees.replay_counts[sequence], span, "a slot is out of range");
  }
  return trees;
}

// Reads five: slots, sequences, lengths, mask and the live count. Rows come after their parents.
inline void next_rows(Call& call, Trees& trees, int width) {
  const Tensor slots = call.next({width}, "the slots"), sequences = call.next({width}, "the sequences");
  const Tensor lengths = call.next({trees.count}, "the lengths");
  trees.mask = call.next({width, trees.span}, "the mask").as<uint8_t>();
  trees.rows = call.next_live(width);
  trees.slots = indices(slots, trees.rows, kMaxSize, "a slot is out of range");
  trees.sequences = indices(sequences, trees.rows, trees.count, "a sequence is out of range");
  trees.lengths = indices(lengths, trees.count, kMaxSize, "a length is out of range");
  for (int row = 0; row < trees.rows; ++row) {
    require(trees.slot_of(row) >= 0 && trees.slot_of(row) < trees.span, "a slot is out of range");
    int earlier = row - 1;
    while (earlier >= 0 && trees.sequences[earlier] != trees.sequences[row]) --earlier;
    require(earlier < 0 || trees.slots[earlier] < trees.slots[row],
            "a sequence's rows must be in the order of their slots");
  }
}

inline Convolution next_tail(Call& call, bool writes_stash) {
  const Tensor tail = call.next({kAnySize, kAnySize, kAnySize}, "the tail");
  const Tensor stash = call.next({tail[0], kAnySize, tail[2]}, "the stash");
  require(tail[1] < kMaxTaps, "the convolution has too many taps");
  Convolution op = {};
  op.trees = next_replay(call, tail[0], stash[1]), op.taps = tail[1] + 1, op.channels = tail[2];
  op.tail = static_cast<float*>(updated_in_place(call, 0, tail));
  op.stash = static_cast<float*>(writes_stash ? updated_in_place(call, 1, stash) : stash.data);
  return op;
}

inline Recurrence next_state(Call& call, bool writes_stash) {
  const Tensor state = call.next({kAnySize, kAnySize, kAnySize, kAnySize, kPanel}, "the state");
  const Tensor stash = call.next({state[0], state[1], kAnySize, kAnySize}, "the stash");
  require(state[1] <= 1024 && state[2] * kPanel <= kMaxHead && state[3] <= kMaxHead, "the state is too large");
  require(stash[3] > state[2] * kPanel + state[3], "the stash does not fit the state");
  Recurrence op = {};
  op.trees = next_replay(call, state[0], stash[2]);
  op.heads = op.key_heads = state[1], op.value_size = state[2] * kPanel, op.key_size = state[3];
  op.state = static_cast<float*>(updated_in_place(call, 0, state));
  op.stash = static_cast<float*>(writes_stash ? updated_in_place(call, 1, stash) : stash.data);
  op.stash_stride = stash[3];
  return op;
}

struct ConvolveOperator {
  static constexpr const char* kName = "Convolve";
  static constexpr Input kInputs[] = {{kFloat}, {kFloat}, {kInt32}, {kInt32}, {kFloat}, {kInt32},
                                      {kInt32}, {kInt32}, {kBool},  {kInt32}, {kFloat}, {kFloat, kOptional}};
  static constexpr Type kOutputs[] = {kFloat, kFloat, kFloat};
  bool gated;

  explicit ConvolveOperator(const Attributes& attributes) : gated(attributes.integer("gated", 0, 1)) {}

  void run(Call& call, const Kernels& kernels) const {
    Convolution op = next_tail(call, true);
    const Tensor input = call.next({kAnySize, kAnySize}, "the input");
    require(input[1] >= (gated ? 3 : 1) * op.channels, "wrong shape of the input");
    op.input = input.as<float>(), op.input_stride = input[1], op.gated = gated;
    next_rows(call, op.trees, input[0]);
    op.weights = call.next({op.taps, op.channels}, "the weights").as<float>();
    op.bias = call.next({op.channels}, "the bias").as<float>();
    op.output = call.output<float>(2, {input[0], op.channels});
    kernels.convolve(op, call.pool());
  }
};

struct RecurOperator {
  static constexpr const char* kName = "Recur";
  static constexpr Input kInputs[] = {{kFloat}, {kFloat}, {kInt32}, {kInt32}, {kFloat}, {kInt32},
                                      {kInt32}, {kInt32}, {kBool},  {kInt32}, {kFloat}, {kFloat}};
  static constexpr Type kOutputs[] = {kFloat, kFloat, kFloat};
  bool corrects;
  int key_heads, value_size;

  explicit RecurOperator(const Attributes& attributes)
      : corrects(attributes.integer("corrects", 0, 1)),
        key_heads(attributes.integer("key_heads", 1, 1024)),
        value_size(attributes.integer("value_size", 1, kMaxHead)) {}

  void run(Call& call, const Kernels& kernels) const {
    Recurrence op = next_state(call, true);
    require(op.heads % key_heads == 0 && value_size <= op.value_size && value_size > op.value_size - kPanel,
            "the state does not fit the heads");
    op.corrects = corrects, op.key_heads = key_heads, op.value_size = value_size;
    const Tensor input = call.next({kAnySize, 2 * key_heads * op.key_size + op.heads * value_size}, "the input");
    op.input = input.as<float>();
    next_rows(call, op.trees, input[0]);
    op.gates = call.next({input[0], op.heads * (1 + corrects)}, "the gates").as<float>();
    op.constants = call.next({3 - corrects, op.heads}, "the constants").as<float>();
    op.output = call.output<float>(2, {input[0], op.heads * value_size});
    kernels.recur(op, call.pool());
  }
};

// Only the replay, for either kind of state.
struct ReplayOperator {
  static constexpr Input kInputs[] = {{kFloat}, {kFloat}, {kInt32}, {kInt32}};
  static constexpr Type kOutputs[] = {kFloat};

  explicit ReplayOperator(const Attributes&) {}
};

struct ReplayTailOperator : ReplayOperator {
  static constexpr const char* kName = "ReplayTail";
  using ReplayOperator::ReplayOperator;

  void run(Call& call, const Kernels& kernels) const { kernels.convolve(next_tail(call, false), call.pool()); }
};

struct ReplayStateOperator : ReplayOperator {
  static constexpr const char* kName = "ReplayState";
  using ReplayOperator::ReplayOperator;

  void run(Call& call, const Kernels& kernels) const { kernels.recur(next_state(call, false), call.pool()); }
};

}  // namespace foretree::ort
