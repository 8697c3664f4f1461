// The kernels that the runtime calls itself, outside any graph. kernels/__init__.py checks their arguments.
#include <algorithm>
#include <new>

#include "kernels.h"
#include "suffix_index.h"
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

// Null if there is no memory.
FORETREE_EXPORT SuffixIndex* foretree_suffix_new() try { return new SuffixIndex; } catch (const std::bad_alloc&) {
  return nullptr;
}

FORETREE_EXPORT void foretree_suffix_delete(SuffixIndex* index) { delete index; }

// False if there is no memory, after which it can only be deleted.
FORETREE_EXPORT bool foretree_suffix_extend(SuffixIndex* index, const int32_t* tokens, int count) try {
  for (int i = 0; i < count; ++i) index->extend(tokens[i]);
  return true;
} catch (const std::bad_alloc&) {
  return false;
}

// A match travels as one number, which is cheaper for ctypes than a struct.
static uint64_t packed(SuffixIndex::Match match) { return uint64_t(match.length) << 32 | uint32_t(match.state); }

FORETREE_EXPORT uint64_t foretree_suffix_ending(const SuffixIndex* index) { return packed(index->ending()); }

FORETREE_EXPORT uint64_t foretree_suffix_advance(const SuffixIndex* index, int state, int length, int32_t token) {
  return index->has({state, length}) ? packed(index->advance({state, length}, token)) : 0;
}

// Returns how many there are, up to `most`.
FORETREE_EXPORT int foretree_suffix_continuations(const SuffixIndex* index, int state, int length, int most,
                                                  int32_t* tokens, double* shares) try {
  if (!index->has({state, length})) return 0;
  int count = 0;
  for (const auto& each : index->continuations({state, length}, most)) {
    tokens[count] = each.token, shares[count++] = each.share;
  }
  return count;
} catch (const std::bad_alloc&) {
  return 0;
}

}  // namespace foretree
