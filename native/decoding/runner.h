// The passes of one graph over a cache, each of them timed.
#pragma once
#include <functional>

#include "decoding/cache.h"
#include "decoding/latency.h"

namespace foretree::native {

class Runner {
 public:
  // Fills what a head reads beside its tokens, once the other inputs of these rows are written.
  std::function<void(const Slots& rows)> complete_inputs;

  Runner(Engine& engine, const std::string& name, const Spec& spec, Cache& cache, Buffers given = {})
      : cache(cache),
        graph(engine, name, kMaxRows, cache.blocks, (given.merge(Buffers(cache.buffers)), given)),
        latency(engine, spec) {}

  void run(const Slots& rows, const Slots& picked) {
    const double start = now();
    cache.write(graph, rows, picked);
    if (complete_inputs) complete_inputs(rows);
    cache.run(graph, rows.size());
    if (cache.state_size) {
      const Slots& own = graph["states"].shape[0] == kMaxRows ? rows : picked;
      for (size_t at = 0; at < own.size(); ++at)
        cache.state(cache.length() + own[at]).assign(graph["states"].row<float>(at));
    }
    latency.observe(rows.size(), picked.size(), cache.length(), now() - start);
  }

  // Runs and commits the next chunk of the text, up to `end`. With `picks_last`, the token before that gets logits.
  void read_chunk(const Tokens& text, int end, bool picks_last = false) {
    cache.pending.clear();
    Slots rows;
    for (int at = cache.length(); at < end && rows.size() < kMaxRows; ++at) {
      rows.push_back(cache.open(text[at], int(rows.size()) - 1));
    }
    run(rows, picks_last && cache.length() + int(rows.size()) == end ? Slots{rows.back()} : Slots{});
    cache.commit(rows);
  }

  Cache& cache;
  const Graph graph;
  Latency latency;
};

}  // namespace foretree::native
