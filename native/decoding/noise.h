// The Gumbel noise of the positions that a round can reach, computed once for each. It is the kernels' own, so a seed
// gives the text that it gives in Python.
#pragma once
#include "engine.h"

namespace foretree::native {

class Noise {
 public:
  explicit Noise(int vocabulary)
      : table(std::make_shared<Buffer>(Layout({{"dtype", "float32"}, {"shape", {Graph::kNoiseRows, vocabulary}}}, {}))) {}

  void start(uint64_t seed) { seed_ = seed, held_.fill(-1); }

  // What decides the token at this position. It lies in the table's row `position % kNoiseRows`.
  Span<float> at(int position) {
    const Span<float> row = table->row<float>(position % Graph::kNoiseRows);
    if (std::exchange(held_[position % Graph::kNoiseRows], position) != position) {
      kernels_.noise({seed_, uint64_t(position), int(row.size), row.data});
    }
    return row;
  }

  const Owned<Buffer> table;

 private:
  const Kernels& kernels_ = *chosen_kernels();
  uint64_t seed_ = 0;
  std::array<int, Graph::kNoiseRows> held_{};
};

}  // namespace foretree::native
