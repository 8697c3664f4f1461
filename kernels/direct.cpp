// The kernels that the runtime calls itself, outside any graph. kernels/__init__.py checks their arguments.
#include <algorithm>

#include "kernels.h"
#include "system.h"

namespace foretree {

// All sets give the same results, so the first choice may stand.
static const Kernels& kernels() {
  static const Kernels* const chosen = chosen_kernels();
  return chosen ? *chosen : *supported_kernels(0);
}

// The name of the index-th instruction set that this CPU can run, fastest first; null past the last.
FORETREE_EXPORT const char* foretree_instruction_set(int index) {
  const Kernels* kernels = supported_kernels(index);
  return kernels ? kernels->name : nullptr;
}

FORETREE_EXPORT void foretree_fill_noise(float* output, int vocabulary, uint64_t seed, uint64_t position) {
  kernels().noise({seed, position, vocabulary, output});
}

FORETREE_EXPORT int32_t foretree_sample(const float* logits, const float* noise, int vocabulary, double temperature,
                                        int top_k, double top_p, double min_p) {
  return kernels().sample({logits, noise, vocabulary, temperature, top_k, top_p, min_p});
}

// False if a token is out of range.
FORETREE_EXPORT bool foretree_penalize(float* logits, int vocabulary, const int32_t* tokens, const int32_t* counts,
                                       int size, float repetition, float frequency, float presence) {
  if (std::any_of(tokens, tokens + size, [&](int32_t token) { return token < 0 || token >= vocabulary; })) return false;
  kernels().penalize({logits, tokens, counts, size, repetition, frequency, presence});
  return true;
}

FORETREE_EXPORT float foretree_log_sum_exp(const float* logits, int vocabulary) {
  return kernels().log_sum_exp(logits, vocabulary);
}

FORETREE_EXPORT void foretree_likeliest(const float* logits, int vocabulary, int count, int32_t* tokens) {
  kernels().likeliest(logits, vocabulary, count, tokens);
}

}  // namespace foretree
