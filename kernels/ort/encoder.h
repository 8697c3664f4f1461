// The operators of an encoder, and those that read its output.
#pragma once
#include <algorithm>
#include <numeric>

#include "ort/attention.h"

namespace foretree::ort {

inline Attention head_settings(const Attributes& attributes) {
  Attention settings = {};
  settings.head_size = attributes.integer("head_size", 1, kMaxHead);
  settings.heads = attributes.integer("heads", 1, 1024);
  settings.scale = attributes.real("scale");
  require(settings.scale > 0, "scale must be positive");
  return settings;
}

// Makes the rows one sequence, each at the slot of its number. Returns `extra` further bytes of scratch memory.
inline void* in_one_sequence(Attention& op, size_t extra) {
  const size_t count = (size_t(op.rows) + 15) / 16 * 16;
  auto* numbers = static_cast<int32_t*>(scratch(Scratch::kOperator, 2 * count * sizeof(int32_t) + extra));
  std::iota(numbers, numbers + count, 0);
  std::memset(numbers + count, 0, count * sizeof(int32_t));
  op.positions = op.slots = numbers, op.sequences = numbers + count;
  return numbers + 2 * count;
}

// Every live row attends to all of them. Keys and values are rounded to `bits`, and not kept.
struct FullAttentionOperator {
  static constexpr const char* kName = "FullAttention";
  static constexpr Input kInputs[] = {{kFloat}, {kInt32}, {kFloat, kOptional}};
  static constexpr Type kOutputs[] = {kFloat};
  Attention settings;
  int bits;

  explicit FullAttentionOperator(const Attributes& attributes)
      : settings(head_settings(attributes)), bits(attributes.integer("bits", 8, 32)) {
    require(bits != 24 && bits % 8 == 0, "bits is out of range");
  }

  void run(Call& call, const Kernels& kernels) const {
    Attention op = settings;
    const Tensor qkv = call.next({kAnySize, 3 * op.heads * op.head_size}, "qkv");
    op.qkv = qkv.as<float>(), op.rows = call.next_live(qkv[0]);
    next_biases(call, op);
    op.output = call.output<float>(0, {qkv[0], op.heads * op.head_size});
    require(bits > 8 || !op.biases, "biases need 16 bits");
    if (!op.rows) return;
    if (bits == 8)
      return kernels.int_attention({op.qkv, op.rows, op.heads, op.head_size, op.scale, op.output}, call.pool());
    const int blocks = (op.rows + kBlock - 1) / kBlock, size = (op.head_size + kBlock - 1) / kBlock * kBlock;
    op.cache = {in_one_sequence(op, size_t(blocks) * op.heads * 2 * size * kBlock * bits / 8), bits, blocks, op.heads,
                size};
    op.lengths = &op.rows;
    kernels.attention(op, call.pool());
  }
};

// Writes one sequence's cross-attention cache.
struct StoreCrossOperator {
  static constexpr const char* kName = "StoreCross";
  static constexpr Input kInputs[] = {{kFloat}, {kAny}, {kInt32}};
  static constexpr Type kOutputs[] = {kAny};
  int head_size;

  explicit StoreCrossOperator(const Attributes& attributes) : head_size(attributes.integer("head_size", 1, kMaxHead)) {}

  void run(Call& call, const Kernels& kernels) const {
    const Tensor kv = call.next({kAnySize, kAnySize}, "the keys and values"), cache = call.next();
    Attention op = {};
    op.cache = cache_of(cache), op.head_size = head_size;
    op.cache.data = updated_in_place(call, 0, cache);
    require(head_size <= op.cache.head_size && kv[1] == int64_t{2} * op.cache.heads * head_size,
            "the cache does not fit the heads");
    op.qkv = kv.as<float>(), op.rows = call.next_live(kv[0]);
    require(op.rows <= op.cache.blocks * kBlock, "a slot is out of range");
    in_one_sequence(op, 0);
    kernels.attention(op, call.pool());
  }
};

// Each row attends to all that its sequence's cache holds. The rows of a tree read it together.
struct CrossAttentionOperator {
  static constexpr const char* kName = "CrossAttention";
  static constexpr Input kInputs[] = {{kFloat}, {kAny}, {kInt32}, {kInt32}, {kInt32}};
  static constexpr Type kOutputs[] = {kFloat};
  Attention settings;

  explicit CrossAttentionOperator(const Attributes& attributes) : settings(head_settings(attributes)) {}

  void run(Call& call, const Kernels& kernels) const {
    Attention op = settings;
    const Tensor queries = call.next({kAnySize, op.heads * op.head_size}, "the queries"), cache = call.next();
    op.cache = cache_of(cache), op.shares_cache = true, op.qkv = queries.as<float>();
    require(op.heads == op.cache.heads && op.head_size <= op.cache.head_size, "the cache does not fit the heads");
    const Tensor sequences = call.next({queries[0]}, "the sequences"), lengths = call.next({cache[0]}, "the lengths");
    op.rows = call.next_live(queries[0]);
    op.positions = op.sequences = indices(sequences, op.rows, cache[0], "a sequence is out of range");  // none rotates
    indices(lengths, cache[0], op.cache.blocks * kBlock + 1, "a length is out of range");
    // A pass at load comes before any encoder has run. It reads the first slot, as a softmax over none has no result.
    auto* seen = static_cast<int32_t*>(scratch(Scratch::kOperator, cache[0] * sizeof(int32_t)));
    for (int sequence = 0; sequence < cache[0]; ++sequence)
      seen[sequence] = std::max(1, lengths.as<int32_t>()[sequence]);
    op.lengths = seen;
    op.output = call.output<float>(0, {queries[0], op.heads * op.head_size});
    kernels.attention(op, call.pool());
  }
};

}  // namespace foretree::ort
