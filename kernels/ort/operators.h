// The operators: each checks its tensors, so that no graph or input can make a kernel leave its buffers.
// tests/definitions.py defines what they compute.
#pragma once
#include <cstring>

#include "ort/call.h"

namespace foretree::ort {

struct Input {
  Type type;
  Presence presence = kRequired;
};

inline const int32_t* indices(const Tensor& tensor, int count, int limit, const char* complaint) {
  const int32_t* values = tensor.as<int32_t>();
  for (int i = 0; i < count; ++i) require(values[i] >= 0 && values[i] < limit, complaint);
  return values;
}

// Reads three inputs: values, scales and gain.
inline Matrix next_matrix(Call& call) {
  const Tensor values = call.next(), scales = call.next();
  Matrix matrix = {};
  if (values.type == kFloat) {
    values.shaped({kAnySize, kAnySize, kPanel}, "the weights");
    matrix = {32, values[0], values[1], 32, values.data, nullptr, nullptr};
  } else {
    require((values.type == kUint8 || values.type == kInt8) && scales.present(), "wrong type of weights");
    values.shaped({kAnySize, kAnySize, kPanel, 4}, "the weights");
    scales.shaped({values[0], kAnySize, kPanel}, "the scales");
    const int bits = values.type == kUint8 ? 4 : 8, inputs = values[1] * (32 / bits), group = inputs / scales[1];
    require((group == 32 || group == 64 || group == kMaxGroup) && group * scales[1] == inputs, "wrong group size");
    matrix = {bits, values[0], inputs, group, values.data, scales.as<uint16_t>(), nullptr};
  }
  require(matrix.inputs % matrix.group == 0, "the weights are not padded to whole groups");
  matrix.gain = call.next({matrix.inputs}, "the gain").as<float>();
  return matrix;
}

inline int bits_of(const Tensor& cache) { return cache.type == kInt8 ? 8 : cache.type == kHalf ? 16 : 32; }

// State is updated in place when its input and output are bound to one buffer, and copied otherwise.
inline void* updated_in_place(Call& call, size_t output, const Tensor& state) {
  void* data = call.output<void>(output, state.sizes, state.rank);
  if (data != state.data) std::memcpy(data, state.data, state.count() * bits_of(state) / 8);
  return data;
}

inline Cache cache_of(Call& call, size_t output, const Tensor& cache) {
  cache.shaped({kAnySize, kAnySize, kAnySize, 2, kAnySize, kBlock}, "the cache");
  require(cache.type == kInt8 || cache.type == kHalf || cache.type == kFloat, "wrong type of cache");
  const int size = cache[4] - (cache.type == kInt8 ? kScaleRows : 0);
  require(size > 0 && size % kBlock == 0 && size <= kMaxHead, "wrong head size of the cache");
  return {updated_in_place(call, output, cache), bits_of(cache), cache[1], cache[2], size};
}

struct LinearOperator {
  static constexpr const char* kName = "Linear";
  static constexpr Input kInputs[] = {{kFloat},
                                      {kAny},
                                      {kHalf, kOptional},
                                      {kFloat},
                                      {kInt32, kOptional},
                                      {kInt32},
                                      {kFloat, kOptional},
                                      {kFloat, kOptional},
                                      {kFloat, kOptional},
                                      {kBool, kOptional}};
  static constexpr Type kOutputs[] = {kFloat};
  Linear settings = {};

  explicit LinearOperator(const Attributes& attributes) {
    settings.outputs = attributes.integer("columns", 1, kMaxSize);
    settings.norm = Norm(attributes.integer("norm", 0, int(Norm::kLayer)));
    settings.epsilon = attributes.real("epsilon");
    settings.activation = Activation(attributes.integer("activation", 0, int(Activation::kSilu)));
    if (settings.activation == Activation::kSoftCap) settings.cap = attributes.real("cap");
  }

  void run(Call& call, const Kernels& kernels) const {
    Linear op = settings;
    const Tensor input = call.next({kAnySize, kAnySize}, "the input");
    op.matrix = next_matrix(call);
    op.input = input.as<float>(), op.inputs = input[1];
    const int columns = op.matrix.panels * kPanel, per_panel = is_gated(op.activation) ? 16 : kPanel;
    require(op.inputs <= op.matrix.inputs && (op.outputs + per_panel - 1) / per_panel == op.matrix.panels,
            "the weights do not fit the input and output");
    const Tensor picks = call.next({kAnySize}, "the picks");
    const int width = picks.present() ? picks[0] : input[0];
    op.rows = call.next_live(width);
    if (picks.present()) op.picks = indices(picks, op.rows, input[0], "a picked row is out of range");
    op.bias = call.next({columns}, "the bias").as<float>();
    op.residual = call.next({input[0], op.outputs}, "the residual").as<float>();
    op.shift = call.next({op.matrix.inputs}, "the shift").as<float>();
    op.wanted = call.next({op.matrix.panels}, "the wanted panels").as<uint8_t>();
    require(!op.wanted || !is_gated(op.activation), "a gated product computes every panel");
    op.output = call.output<float>(0, {width, op.outputs});
    if (op.rows) call.reading(op.matrix);
    kernels.linear(op, call.pool());
  }
};

struct AddNormOperator {
  static constexpr const char* kName = "AddNorm";
  static constexpr Input kInputs[] = {
      {kFloat}, {kFloat, kOptional}, {kInt32}, {kInt32, kOptional}, {kFloat, kOptional}, {kFloat, kOptional}};
  static constexpr Type kOutputs[] = {kFloat};
  AddNorm settings = {};

  explicit AddNormOperator(const Attributes& attributes) {
    settings.norm = Norm(attributes.integer("norm", 0, int(Norm::kLayer)));
    settings.epsilon = attributes.real("epsilon");
    settings.gelu = attributes.integer("gelu", 0, 1);
  }

  void run(Call& call, const Kernels& kernels) const {
    AddNorm op = settings;
    const Tensor input = call.next({kAnySize, kAnySize}, "the input");
    const Tensor residual = call.next({kAnySize, input[1]}, "the residual");
    op.input = input.as<float>(), op.residual = residual.as<float>(), op.size = input[1];
    op.rows = call.next_live(input[0]);
    const Tensor picks = call.next({input[0]}, "the picks");
    if (residual.present()) {
      if (picks.present()) op.picks = indices(picks, op.rows, residual[0], "a picked row is out of range");
      require(picks.present() || op.rows <= residual[0], "wrong shape of the residual");
    }
    op.gain = call.next({op.size}, "the gain").as<float>();
    op.shift = call.next({op.size}, "the shift").as<float>();
    op.output = call.output<float>(0, {input[0], op.size});
    kernels.add_norm(op);
  }
};

struct EmbedOperator {
  static constexpr const char* kName = "Embed";
  static constexpr Input kInputs[] = {{kInt32}, {kAny}, {kHalf, kOptional}, {kFloat}, {kInt32}};
  static constexpr Type kOutputs[] = {kFloat};
  int outputs;

  explicit EmbedOperator(const Attributes& attributes) : outputs(attributes.integer("columns", 1, kMaxSize)) {}

  void run(Call& call, const Kernels& kernels) const {
    const Tensor tokens = call.next({kAnySize}, "the tokens");
    const Matrix matrix = next_matrix(call);
    require(outputs <= matrix.inputs, "the weights do not fit the output");
    const int rows = call.next_live(tokens[0]);
    kernels.embed({matrix, indices(tokens, rows, matrix.panels * kPanel, "a token is out of range"), rows, outputs,
                   call.output<float>(0, {tokens[0], outputs})});
  }
};

struct AttentionOperator {
  static constexpr const char* kName = "Attention";
  static constexpr Input kInputs[] = {{kFloat}, {kAny},   {kFloat, kOptional}, {kInt32}, {kInt32}, {kInt32}, {kInt32},
                                      {kBool},  {kInt32}, {kFloat, kOptional}};
  static constexpr Type kOutputs[] = {kFloat, kAny};
  Attention settings = {};

  explicit AttentionOperator(const Attributes& attributes) {
    settings.heads = attributes.integer("heads", 1, 1024);
    settings.head_size = attributes.integer("head_size", 1, kMaxHead);
    settings.scale = attributes.real("scale");
    require(settings.scale > 0, "scale must be positive");
    settings.epsilon = attributes.real("epsilon"), settings.cap = attributes.real("cap");
    settings.window = attributes.integer("window", 0, kMaxSize);
  }

  void run(Call& call, const Kernels& kernels) const {
    Attention op = settings;
    const Tensor qkv = call.next(), cache = call.next();
    op.cache = cache_of(call, 1, cache);
    require(op.heads % op.cache.heads == 0 && op.head_size <= op.cache.head_size, "the cache does not fit the heads");
    op.qkv = qkv.shaped({kAnySize, (op.heads + 2 * op.cache.heads) * op.head_size}, "qkv").as<float>();
    const int width = qkv[0];
    const Tensor rope = call.next({kAnySize, 2, kAnySize}, "the rotary table");
    op.rope = rope.as<float>(), op.pairs = rope.present() ? rope[2] : 0;
    require(2 * op.pairs <= op.head_size, "the rotary table does not fit the heads");
    const Tensor positions = call.next({width}, "the positions"), slots = call.next({width}, "the slots");
    const Tensor sequences = call.next({width}, "the sequences"), lengths = call.next({cache[0]}, "the lengths");
    const Tensor mask = call.next({width, kAnySize}, "the mask");
    op.mask = mask.as<uint8_t>(), op.span = mask[1];
    op.rows = call.next_live(width);
    op.head_gains = call.next({2, op.head_size}, "the head gains").as<float>();
    const int capacity = op.cache.blocks * kBlock;
    op.positions = indices(positions, op.rows, rope.present() ? rope[0] : kMaxSize, "a position is out of range");
    op.slots = indices(slots, op.rows, capacity, "a slot is out of range");
    op.sequences = indices(sequences, op.rows, cache[0], "a sequence is out of range");
    op.lengths = indices(lengths, cache[0], capacity, "a length is out of range");
    for (int row = 0; row < op.rows; ++row) {
      const int column = op.slots[row] - op.lengths[op.sequences[row]];
      const uint8_t* seen = op.mask + size_t(row) * op.span;
      require(column >= 0 && column < op.span && seen[column], "a row must see its own slot");
      require(!std::memchr(seen + column + 1, true, op.span - column - 1), "a row cannot see later slots");
    }
    op.output = call.output<float>(0, {width, op.heads * op.head_size});
    kernels.attention(op, call.pool());
  }
};

struct CommitOperator {
  static constexpr const char* kName = "Commit";
  static constexpr Input kInputs[] = {{kAny}, {kInt32}, {kInt32}};
  static constexpr Type kOutputs[] = {kAny};

  explicit CommitOperator(const Attributes&) {}

  void run(Call& call, const Kernels& kernels) const {
    const Tensor cache = call.next(), moves = call.next({kAnySize, 3}, "the moves");
    const Commit op = {cache_of(call, 0, cache), moves.as<int32_t>(), call.next_live(moves[0])};
    for (int i = 0; i < 3 * op.count; ++i) {
      require(op.moves[i] >= 0 && op.moves[i] < (i % 3 ? op.cache.blocks * kBlock : cache[0]),
              "a move is out of range");
    }
    kernels.commit(op, call.pool());
  }
};

inline Rank next_ranking(Call& call, int& width) {
  const Tensor logits = call.next({kAnySize, kAnySize}, "the logits"),
               noise = call.next({kAnySize, kAnySize}, "the noise");
  width = logits[0];
  const Tensor noise_rows = call.next({width}, "the noise rows");
  Rank op = {};
  op.temperatures = call.next({width}, "the temperatures").as<float>();
  op.rows = call.next_live(width);
  op.noise_rows = indices(noise_rows, op.rows, noise[0], "a noise row is out of range");
  op.logits = logits.as<float>(), op.logits_stride = logits[1];
  op.noise = noise.as<float>(), op.noise_stride = noise[1];
  op.vocabulary = logits[1] < noise[1] ? logits[1] : noise[1];  // a draft's may be padded differently
  return op;
}

struct ChooseOperator {
  static constexpr const char* kName = "Choose";
  static constexpr Input kInputs[] = {{kFloat}, {kFloat}, {kInt32}, {kFloat}, {kInt32}};
  static constexpr Type kOutputs[] = {kInt32};

  explicit ChooseOperator(const Attributes&) {}

  void run(Call& call, const Kernels& kernels) const {
    int width;
    Rank op = next_ranking(call, width);
    op.ranks = 1;
    op.tokens = call.output<int32_t>(0, {width});
    kernels.rank(op, call.pool());
  }
};

struct RankOperator {
  static constexpr const char* kName = "Rank";
  static constexpr auto& kInputs = ChooseOperator::kInputs;
  static constexpr Type kOutputs[] = {kInt32, kFloat};
  int ranks;
  float sharpness;

  explicit RankOperator(const Attributes& attributes)
      : ranks(attributes.integer("ranks", 1, kMaxRanks)), sharpness(attributes.real("sharpness")) {}

  void run(Call& call, const Kernels& kernels) const {
    int width;
    Rank op = next_ranking(call, width);
    op.ranks = ranks, op.sharpness = sharpness;
    op.tokens = call.output<int32_t>(0, {width, ranks});
    op.chances = call.output<float>(1, {width, ranks});
    kernels.rank(op, call.pool());
  }
};

}  // namespace foretree::ort
