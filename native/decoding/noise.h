// The Gumbel noise of the positions that a round can reach, computed once for each. It is the kernels' own, so a seed
// gives the text that it gives in Python.
#pragma once
#include "engine.h"

namespace foretree::native {

class Noise {
 public:
  explicit Noise(int vocabulary)
      : table(
            std::make_shared<Buffer>(Layout({{"dtype", "float32"}, {"shape", {Graph::kNoiseRows, vocabulary}}}, {}))) {}
  // For a draft with its own vocabulary: each token gets the noise of the target's token that it stands for.
  Noise(Noise& source, const Tokens& to_target) : Noise(to_target.size()) {
    source_ = &source, to_target_ = &to_target;
  }

  void start(uint64_t seed) { seed_ = seed, held_.fill(-1); }

  // What decides the token at this position. It lies in the table's row `position % kNoiseRows`.
  Span<float> at(int position) {
    const Span<float> row = table->row<float>(position % Graph::kNoiseRows);
    if (std::exchange(held_[position % Graph::kNoiseRows], position) == position) return row;
    if (!source_) return kernels_.noise({seed_, uint64_t(position), int(row.size), row.data}), row;
    const float* shared = source_->at(position).data;
    std::transform(to_target_->begin(), to_target_->end(), row.data, [&](Token token) { return shared[token]; });
    return row;
  }

  const Owned<Buffer> table;

 private:
  const Kernels& kernels_ = *chosen_kernels();
  Noise* source_ = nullptr;
  const Tokens* to_target_ = nullptr;
  uint64_t seed_ = 0;
  std::array<int, Graph::kNoiseRows> held_{};
};

}  // namespace foretree::native
