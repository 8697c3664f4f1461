// Runs every kernel on fixed inputs, under each instruction set of this CPU and with 1 and 3 threads, and prints
// a hash of each kernel's outputs. Any two runs must agree, and every architecture must print hashes.txt.
// Buffers have exactly their size, so that a sanitizer sees any access past the end.
#include <cstdio>
#include <cstring>
#include <utility>
#include <vector>

#include "kernels.h"
#include "workers.h"

namespace {
using namespace foretree;
using std::vector;

class Random {
 public:
  uint32_t bits() { return uint32_t((state_ = state_ * 6364136223846793005u + 1442695040888963407u) >> 32); }
  template <class T, class Draw>
  vector<T> many(size_t count, Draw draw) {
    vector<T> values(count);
    for (T& value : values) value = T(draw());
    return values;
  }
  vector<float> floats(size_t count, float bound) {
    return many<float>(count, [&] { return float(int32_t(bits()) >> 8) * 0x1p-23f * bound; });
  }
  // From subnormal up to 2, of either sign.
  vector<uint16_t> halves(size_t count) {
    return many<uint16_t>(count, [&] { return bits() & 0xbfff; });
  }

 private:
  uint64_t state_ = 1;
};

struct Hash {
  uint64_t value = 0xcbf29ce484222325u;
  template <class T>
  void add(const vector<T>& values) {
    const auto* bytes = reinterpret_cast<const uint8_t*>(values.data());
    for (size_t i = 0; i < values.size() * sizeof(T); ++i) value = (value ^ bytes[i]) * 0x100000001b3u;
  }
};

struct RandomMatrix {
  vector<int8_t> levels;
  vector<float> floats, gain;
  vector<uint16_t> scales;
  Matrix matrix;

  RandomMatrix(Random& random, int bits, int panels, int inputs, int group, int experts = 1) {
    const size_t count = size_t(experts) * panels * kPanel * inputs;
    if (bits == 32) floats = random.floats(count, 1);
    if (bits == 8) levels = random.many<int8_t>(count, [&] { return int(random.bits() % 255) - 127; });
    if (bits == 4) levels = random.many<int8_t>(count / 2, [&] { return random.bits(); });
    scales = random.halves(count / group), gain = random.floats(experts * inputs, 0.01f);
    const void* values = bits == 32 ? static_cast<const void*>(floats.data()) : levels.data();
    matrix = {bits, panels, inputs, group, values, scales.data(), gain.data()};
  }
};

void linear(const Kernels& kernels, const Pool& pool, Random& random, Hash& hash) {
  const struct {
    int inputs, padded, group, outputs;
  } shapes[] = {{5, 32, 32, 3}, {192, 192, 64, 70}, {1024, 1024, 128, 200}};
  for (const int bits : {4, 8, 32}) {
    for (const auto& [inputs, padded, group, outputs] : shapes) {
      for (const int rows : {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 29}) {
        const bool plain = rows % 2;
        const int per_panel = plain ? kPanel : kPanel / 2, panels = (outputs + per_panel - 1) / per_panel;
        const RandomMatrix weights(random, bits, panels, padded, bits == 32 ? 32 : group);
        const auto input = random.floats(rows * inputs, 4), bias = random.floats(panels * kPanel, 1);
        const auto residual = random.floats(rows * outputs, 1);
        const auto picks = random.many<int32_t>(rows, [&] { return random.bits() % rows; });
        vector<float> output(rows * outputs);
        Linear op = {};
        op.matrix = weights.matrix, op.input = input.data(), op.output = output.data();
        op.rows = rows, op.inputs = inputs, op.outputs = outputs;
        const auto shift = random.floats(padded, 1);
        const auto wanted = random.many<uint8_t>(panels, [&] { return random.bits() % 2; });
        if (rows % 4 == 3) {
          op.norm = Norm::kLayer, op.epsilon = 1e-5f, op.shift = shift.data(), op.wanted = wanted.data();
          op.activation = rows == 3 ? Activation::kGelu : Activation::kSoftCap, op.cap = 3;
        }
        if (!plain) {
          op.norm = Norm::kRms, op.epsilon = 1e-5f, op.activation = rows % 4 ? Activation::kSwiGlu : Activation::kGeGlu;
          op.picks = picks.data(), op.bias = bias.data(), op.residual = residual.data();
        }
        kernels.linear(op, pool);
        hash.add(output);
      }
    }
  }
}

// Inputs that one outlier makes equally large, and weights at their ends: short sums at their limit, and past it.
void extreme_linear(const Kernels& kernels, const Pool& pool, Random& random, Hash& hash) {
  constexpr int kInputs = 512;
  for (const int group : {64, 128}) {
    for (int rows = 1; rows <= 19; ++rows) {
      RandomMatrix weights(random, 4, 2, kInputs, group);
      for (size_t i = 0; i < weights.levels.size() / 2; ++i) weights.levels[i] = i / 4 % 2 ? 0 : -1;
      for (float& gain : weights.gain) gain = 1;
      auto input = random.floats(rows * kInputs, 1);
      for (int outlier = 0; outlier < 3; ++outlier) {
        input[random.bits() % (rows * kInputs / group) * group] = outlier % 2 ? -1e4f : 25.f + 20 * outlier;
      }
      vector<float> output(rows * 2 * kPanel);
      Linear op = {};
      op.matrix = weights.matrix, op.input = input.data(), op.output = output.data();
      op.rows = rows, op.inputs = kInputs, op.outputs = 2 * kPanel;
      kernels.linear(op, pool);
      hash.add(output);
    }
  }
}

// Rows that end inside a tile of AMX, and that take several tiles or blocks.
void tall_linear(const Kernels& kernels, const Pool& pool, Random& random, Hash& hash) {
  constexpr int kOutputs = 37;
  for (const int rows : {13, 16, 33, 197, 389}) {
    for (const auto& [bits, group] : {std::pair{4, 64}, {4, 128}, {8, 64}, {8, 128}}) {
      const int inputs = group * (rows < 100 ? 3 : 1);
      const RandomMatrix weights(random, bits, 2, inputs, group);
      const auto input = random.floats(rows * inputs, 4), residual = random.floats(rows * kOutputs, 1);
      vector<float> output(residual.size());
      Linear op = {};
      op.matrix = weights.matrix, op.input = input.data(), op.residual = residual.data(), op.output = output.data();
      op.rows = rows, op.inputs = inputs, op.outputs = kOutputs;
      kernels.linear(op, pool);
      hash.add(output);
    }
  }
}

void add_norm(const Kernels& kernels, const Pool&, Random& random, Hash& hash) {
  for (const Norm norm : {Norm::kNone, Norm::kRms, Norm::kLayer}) {
    const auto input = random.floats(2 * 37, 4), gain = random.floats(37, 1), residual = random.floats(3 * 37, 1);
    const vector<int32_t> picks = {2, 0};
    vector<float> output(input.size());
    kernels.add_norm({input.data(), gain.data(), residual.data(), picks.data(), 2, 37, norm, 1e-6f, output.data(),
                      norm == Norm::kLayer ? gain.data() : nullptr, norm == Norm::kLayer});
    hash.add(output);
  }
}

void embed(const Kernels& kernels, const Pool&, Random& random, Hash& hash) {
  for (const int bits : {4, 8, 32}) {
    for (const int group : {32, 64, 128}) {
      const RandomMatrix table(random, bits, 3, 128, bits == 32 ? 32 : group);
      const vector<int32_t> tokens = {0, 17, 40, 95};
      vector<float> output(tokens.size() * 101);
      kernels.embed({table.matrix, tokens.data(), int(tokens.size()), 101, output.data()});
      hash.add(output);
    }
  }
}

// Two sequences, each with a random tree, and then a commit.
void attend_once(const Kernels& kernels, const Pool& pool, Random& random, Hash& hash, int heads, int key_heads,
                 int size, int rows, int bits, int blocks = 3) {
  const int padded = (size + kBlock - 1) / kBlock * kBlock, span = 24;
  const size_t cached = size_t(2) * blocks * key_heads * 2 * (padded + (bits == 8 ? kScaleRows : 0)) * kBlock;
  // At int8, these bytes are levels of any size and scales that are finite.
  auto narrow = random.halves(bits == 32 ? 0 : cached * bits / 16);
  auto wide = random.floats(bits == 32 ? cached : 0, 2);
  const vector<int32_t> lengths = {0, blocks * kBlock - (rows + 1) / 2};
  vector<int32_t> positions(rows), slots(rows), sequences(rows);
  vector<uint8_t> mask(rows * span);
  for (int row = 0; row < rows; ++row) {
    const int sequence = sequences[row] = row >= rows / 2, first = sequence * (rows / 2), column = row - first;
    slots[row] = positions[row] = lengths[sequence] + column;
    if (column) {
      const int parent = first + random.bits() % column;
      std::memcpy(&mask[row * span], &mask[parent * span], span);
      positions[row] = positions[parent] + 1;
    }
    mask[row * span + column] = 1;
  }
  auto qkv = random.floats(rows * (heads + 2 * key_heads) * size, 3);
  qkv.back() = 1e9f, qkv[qkv.size() - 2] = 3e-7f;  // beyond fp16, and subnormal in it
  const auto rope = random.floats(blocks * kBlock * size, 1);
  vector<float> output(rows * heads * size);
  Attention op = {};
  op.cache = {bits < 32 ? static_cast<void*>(narrow.data()) : wide.data(), bits, blocks, key_heads, padded};
  op.qkv = qkv.data(), op.rows = rows, op.heads = heads, op.head_size = size, op.scale = 0.125f;
  op.rope = rope.data(), op.pairs = size / 2, op.positions = positions.data(), op.slots = slots.data();
  op.sequences = sequences.data(), op.lengths = lengths.data(), op.mask = mask.data(), op.span = span;
  op.output = output.data();
  const auto head_gains = random.floats(2 * size, 1);
  if (size != 64)
    op.window = size == 6 ? 3 : 40 * (blocks / 3), op.cap = 2, op.head_gains = head_gains.data(), op.epsilon = 1e-6f;
  if (size == 32) op.rope = nullptr, op.pairs = 0;
  kernels.attention(op, pool);
  const vector<int32_t> moves = {0, 3, 1, 0, 40, 2, 1, 95, 63};
  kernels.commit({op.cache, moves.data(), 3}, pool);
  hash.add(output), hash.add(narrow), hash.add(wide);
}

void attention(const Kernels& kernels, const Pool& pool, Random& random, Hash& hash) {
  const int shapes[][3] = {{2, 2, 6}, {9, 3, 64}, {16, 16, 32}, {4, 1, 80}};
  for (const auto& [heads, key_heads, size] : shapes) {
    for (const int rows : {1, 7, 40}) {
      for (const int bits : {16, 32}) attend_once(kernels, pool, random, hash, heads, key_heads, size, rows, bits);
    }
  }
}

void int8_attention(const Kernels& kernels, const Pool& pool, Random& random, Hash& hash) {
  const int shapes[][3] = {{2, 2, 6}, {9, 3, 64}, {4, 1, 80}, {2, 1, 128}};
  for (const auto& [heads, key_heads, size] : shapes) {
    for (const int rows : {1, 7, 40}) attend_once(kernels, pool, random, hash, heads, key_heads, size, rows, 8);
  }
}

// Long enough for threads to share one head.
void long_attention(const Kernels& kernels, const Pool& pool, Random& random, Hash& hash) {
  for (const int bits : {8, 16}) {
    for (const int rows : {1, 2}) {
      attend_once(kernels, pool, random, hash, 3, 1, 64, rows, bits, 27);
      attend_once(kernels, pool, random, hash, 2, 1, 250, rows, bits, 27);
    }
  }
}

void int_attention(const Kernels& kernels, const Pool& pool, Random& random, Hash& hash) {
  const int shapes[][3] = {{1, 2, 5}, {29, 2, 72}, {131, 1, 64}, {7, 1, 128}, {14, 1, 128}};
  for (const auto& [rows, heads, size] : shapes) {
    const auto qkv = random.floats(rows * 3 * heads * size, 3);
    vector<float> output(rows * heads * size);
    kernels.int_attention({qkv.data(), rows, heads, size, 0.125f, output.data()}, pool);
    hash.add(output);
  }
}

// An encoder of text: relative biases, and then so many rows that threads share them.
void encoder_layer(const Kernels& kernels, const Pool& pool, Random& random, Hash& hash) {
  constexpr int kRows = 199, kSize = 6, kReach = kBiasMargin + 5;
  const auto qkv = random.floats(kRows * 3 * kSize, 3), biases = random.floats(2 * kReach + 1, 2);
  const vector<int32_t> sequences(kRows), lengths = {kRows};
  const auto slots = random.many<int32_t>(kRows, [slot = 0]() mutable { return slot++; });
  vector<uint16_t> cache(7 * 2 * kBlock * kBlock);
  vector<float> attended(kRows * kSize), output(kRows * 3);
  Attention op = {};
  op.cache = {cache.data(), 16, 7, 1, kBlock};
  op.qkv = qkv.data(), op.rows = kRows, op.heads = 1, op.head_size = kSize, op.scale = 1, op.output = attended.data();
  op.positions = op.slots = slots.data(), op.sequences = sequences.data(), op.lengths = lengths.data();
  op.biases = biases.data(), op.reach = kReach;
  kernels.attention(op, pool);
  const RandomMatrix weights(random, 8, 1, 32, 32);
  Linear product = {};
  product.matrix = weights.matrix, product.input = attended.data(), product.output = output.data();
  product.rows = kRows, product.inputs = kSize, product.outputs = 3, product.activation = Activation::kExactGelu;
  kernels.linear(product, pool);
  hash.add(attended), hash.add(output);
}

// Storing alone, and then attending alone under a mask that lets rows see later ones.
void split_attention(const Kernels& kernels, const Pool& pool, Random& random, Hash& hash) {
  constexpr int kRows = 5, kHeads = 4, kKeyHeads = 2, kSize = 21, kUnread = 3;
  for (const bool all : {false, true}) {
    auto cache = random.halves(2 * kKeyHeads * 2 * kBlock * kBlock);
    const vector<int32_t> slots = {30, 31, 32, 33, 34}, sequences(kRows), lengths = {30};
    const auto mask = random.many<uint8_t>(kRows * kRows, [&] { return random.bits() % 2; });
    const auto qkv = random.floats(kRows * (kHeads * kSize + kUnread), 3), rope = random.floats(35 * 2 * 7, 1);
    const auto gains = random.floats((all ? kHeads : 2) * kSize, 1), scales = random.floats(35, 2);
    vector<float> output(kRows * kHeads * kSize);
    Attention op = {};
    op.cache = {cache.data(), 16, 2, kKeyHeads, kBlock}, op.qkv = qkv.data(), op.unread = kUnread;
    op.rows = kRows, op.head_size = kSize, op.scale = 0.2f, op.rope = rope.data(), op.pairs = 7;
    op.positions = op.slots = slots.data(), op.sequences = sequences.data(), op.lengths = lengths.data();
    op.head_gains = gains.data(), op.epsilon = 1e-6f, op.norms_all_heads = all, op.norms_values = !all;
    kernels.attention(op, pool);
    op.heads = kHeads, op.shares_cache = true, op.query_scales = scales.data();
    op.mask = mask.data(), op.span = kRows, op.output = output.data();
    kernels.attention(op, pool);
    hash.add(cache), hash.add(output);
  }
}

void gate(const Kernels& kernels, const Pool& pool, Random& random, Hash& hash) {
  for (const auto activation : {GateActivation::kSigmoid, GateActivation::kSilu, GateActivation::kGelu}) {
    for (int form = 0; form < 4; ++form) {
      const int rows = form ? 2 : 40, group = 37, size = 3 * group, stride = form == 3 ? 3 : size;
      const auto input = random.floats(rows * size, 4), gates = random.floats(rows * stride, 9);
      const auto gain = random.floats(size, 1);
      vector<float> output(input.size());
      kernels.gate({input.data(), gates.data(), rows, size, stride, group, activation, form == 3,
                    form % 3 ? gain.data() : nullptr, form == 1, 1e-6f, output.data()},
                   pool);
      hash.add(output);
    }
  }
}

void experts(const Kernels& kernels, const Pool& pool, Random& random, Hash& hash) {
  constexpr int kCount = 19, kSize = 70, kInner = 21;
  for (const int bits : {4, 8, 32}) {
    const RandomMatrix gate_up(random, bits, 2, 96, 32, kCount), down(random, bits, 3, 32, 32, kCount);
    for (const int rows : {0, 1, 2, 15}) {
      const auto input = random.floats(rows * kSize, 4), residual = random.floats(rows * kSize, 1e-3f);
      const auto logits = random.floats(rows * kCount, 3), bias = random.floats(kCount, 0.3f);
      vector<float> output(input.size());
      kernels.experts({gate_up.matrix, down.matrix, kCount, 4, input.data(), residual.data(), rows, kSize, kInner,
                       1e-6f, logits.data(), bits == 8, rows == 1 ? nullptr : bias.data(), rows != 2, output.data()},
                      pool);
      hash.add(output);
    }
  }
}

// Calls pass(trees) for three passes over two sequences' random trees. The second grows the first's trees,
// and the third replays a path of each before it starts anew.
constexpr int kSpan = 12;
template <class Pass>
void for_each_pass(Random& random, Pass pass) {
  vector<uint8_t> paths(2 * kSpan * kSpan);
  vector<int32_t> replay(2 * kSpan), counts(2);
  const vector<int32_t> lengths = {0, 7};
  for (const auto& [first, end] : {std::pair{0, 8}, {8, kSpan}, {0, 3}}) {
    vector<int32_t> slots, sequences;
    vector<uint8_t> mask;
    for (int at = 2 * first; at < 2 * end; ++at) {
      const int slot = at / 2, sequence = at % 2, parent = slot - 1 - int(random.bits() % (sequence ? 2 : 4));
      uint8_t* path = &paths[at * kSpan];
      for (int i = 0; i < kSpan; ++i)
        path[i] = i == slot || (parent >= 0 && paths[(2 * parent + sequence) * kSpan + i]);
      slots.push_back(lengths[sequence] + slot), sequences.push_back(sequence);
      mask.insert(mask.end(), path, path + kSpan);
    }
    pass(Trees{2, kSpan, replay.data(), counts.data(), int(slots.size()), slots.data(), sequences.data(),
               lengths.data(), mask.data()});
    for (int i = 0; end == kSpan && i < 2 * kSpan; ++i) {
      if (mask[mask.size() - 2 * kSpan + i]) replay[i / kSpan * kSpan + counts[i / kSpan]++] = i % kSpan;
    }
  }
}

void convolve(const Kernels& kernels, const Pool& pool, Random& random, Hash& hash) {
  for (const int taps : {2, 4, 7}) {
    const int channels = taps == 4 ? 1061 : 37, stride = taps == 4 ? channels : 3 * channels;
    auto tail = random.floats(2 * (taps - 1) * channels, 1), stash = random.floats(2 * kSpan * channels, 1);
    const auto weights = random.floats(taps * channels, 1), bias = random.floats(channels, 1);
    for_each_pass(random, [&](const Trees& trees) {
      const auto input = random.floats(trees.rows * stride, 3);
      vector<float> output(trees.rows * channels);
      kernels.convolve({trees, tail.data(), stash.data(), taps, channels, weights.data(),
                        taps == 2 ? nullptr : bias.data(), input.data(), stride, taps != 4, output.data()},
                       pool);
      hash.add(output), hash.add(tail);
    });
  }
}

void recur(const Kernels& kernels, const Pool& pool, Random& random, Hash& hash) {
  constexpr int kHeads = 4, kKeyHeads = 2;
  for (const bool corrects : {false, true}) {
    for (const auto& sizes : {std::pair{21, 70}, {8, 3}, {3, 160}}) {
      const int keys = sizes.first, values = sizes.second, columns = (values + kPanel - 1) / kPanel * kPanel;
      const int stride = columns + keys + 1;
      auto state = random.floats(2 * kHeads * columns * keys, 1), stash = random.floats(2 * kHeads * kSpan * stride, 1);
      auto constants = random.floats((3 - corrects) * kHeads, 1);
      for (int head = 0; head < kHeads; ++head) constants[head] = -0.1f - 2 * head * head;
      for_each_pass(random, [&](const Trees& trees) {
        const auto input = random.floats(trees.rows * (2 * kKeyHeads * keys + kHeads * values), 2);
        const auto gates = random.floats(trees.rows * kHeads * (1 + corrects), 4);
        vector<float> output(trees.rows * kHeads * values);
        kernels.recur({trees, state.data(), stash.data(), stride, kHeads, kKeyHeads, keys, values, corrects,
                       input.data(), gates.data(), constants.data(), output.data()},
                      pool);
        hash.add(output), hash.add(state);
      });
    }
  }
}

void sampling(const Kernels& kernels, const Pool&, Random& random, Hash& hash) {
  for (const int vocabulary : {3, 130, 5001}) {
    auto logits = random.floats(vocabulary, 6);
    const vector<int32_t> seen = {2, 0, 1}, counts = {0, 3, 1};
    kernels.penalize({logits.data(), seen.data(), counts.data(), 3, 1.3f, 0.1f, 0.2f});
    vector<int32_t> tokens(vocabulary < 20 ? vocabulary : 20);
    kernels.likeliest(logits.data(), vocabulary, int(tokens.size()), tokens.data());
    for (int filters = 0; filters < 16; ++filters) {
      const auto noise = random.floats(vocabulary, 5);
      tokens.push_back(kernels.sample({logits.data(), noise.data(), vocabulary, filters & 8 ? 0.7 : 2,
                                       filters & 1 ? 20 : 0, filters & 2 ? 0.3 : 1, filters & 4 ? 0.4 : 0}));
    }
    logits.push_back(kernels.log_sum_exp(logits.data(), vocabulary));
    hash.add(tokens), hash.add(logits);
  }
}

void rank(const Kernels& kernels, const Pool& pool, Random& random, Hash& hash) {
  for (const int vocabulary : {3, 130, 1001}) {
    const auto logits = random.floats(2 * vocabulary, 20), noise = random.floats(vocabulary, 3);
    const vector<int32_t> noise_rows = {0, 0};
    const vector<float> temperatures = {0, 0.7f};
    vector<int32_t> tokens(2 * 4);
    vector<float> chances(2 * 4);
    kernels.rank({logits.data(), noise.data(), 2, vocabulary, vocabulary, vocabulary, noise_rows.data(),
                  temperatures.data(), 4, 1.5f, tokens.data(), chances.data()},
                 pool);
    hash.add(tokens), hash.add(chances);
  }
}

void noise(const Kernels& kernels, const Pool&, Random& random, Hash& hash) {
  for (const int vocabulary : {1, 100, 20000}) {
    vector<float> output(vocabulary);
    kernels.noise({random.bits() * 0x100000001u, uint64_t(vocabulary) << 20, vocabulary, output.data()});
    hash.add(output);
  }
}

}  // namespace

// With the name of an instruction set, only that one runs.
int main(int count, char** arguments) {
  const struct {
    const char* name;
    void (*run)(const Kernels&, const Pool&, Random&, Hash&);
  } cases[] = {{"linear", linear},
               {"add_norm", add_norm},
               {"embed", embed},
               {"attention", attention},
               {"rank", rank},
               {"noise", noise},
               {"extreme_linear", extreme_linear},
               {"int8_attention", int8_attention},
               {"long_attention", long_attention},
               {"sampling", sampling},
               {"split_attention", split_attention},
               {"gate", gate},
               {"experts", experts},
               {"convolve", convolve},
               {"recur", recur},
               {"int_attention", int_attention},
               {"encoder_layer", encoder_layer},
               {"tall_linear", tall_linear}};
  int failures = 0;
  for (int index = 0; const Kernels* kernels = supported_kernels(index); ++index) std::printf("# %s\n", kernels->name);
  for (const auto& [name, run] : cases) {
    uint64_t expected = 0;
    for (int index = 0; const Kernels* kernels = supported_kernels(index); ++index) {
      if (count > 1 && std::strcmp(arguments[1], kernels->name)) continue;
      for (const int threads : {1, 3}) {
        Random random;
        Hash hash;
        run(*kernels, Workers(threads).pool(), random, hash);
        if (!expected) expected = hash.value;
        if (hash.value == expected) continue;
        std::fprintf(stderr, "%s differs under %s with %d threads\n", name, kernels->name, threads);
        ++failures;
      }
    }
    std::printf("%s %016llx\n", name, static_cast<unsigned long long>(expected));
  }
  return failures != 0;
}
