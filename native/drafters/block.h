// DFlash and DSpark: one pass scores every depth, and a whole tree grows from it. The cache holds every token but the
// last, with keys and values that are made from the target's states.
#pragma once
#include "drafters/neural.h"

namespace foretree::native {

class BlockDrafter : public NeuralDrafter {
 public:
  BlockDrafter(Engine& engine, Runner& target, Noise& noise)
      : NeuralDrafter(engine, target, noise),
        idle_rows_(!spec.json.value("anchor_predicts", false)),
        mask_(spec.count("mask_token", INT32_MAX)),
        cache_(engine, "draft", std::min(target.cache.context, spec.context), false),
        block_(engine, "draft", with_weights(false), cache_, shared()),
        reader_(engine, "draft_context", with_weights(true), cache_) {
    is_block = true, most_depth = depth = std::clamp(spec.count("block", kMaxRows) - idle_rows_, 1, depth);
    reader_.complete_inputs = [this](const Slots& rows) {
      for (const int slot : rows)
        reader_.graph["states"].row<float>(slot).assign(target_.cache.state(cache_.length() + slot));
    };
    block_.complete_inputs = [this](const Slots& rows) {  // all rows see each other, except in a layer with a window
      for (const int slot : rows) {
        const Span<bool> seen = block_.graph["mask"].row<bool>(slot);
        if (block_.graph.has("window_mask")) block_.graph["window_mask"].row<bool>(slot).assign(seen);
        seen.part(0, rows.size()).fill(true);
      }
    };
    if (spec.json.at("kind") != "dspark") return;
    Buffers given = shared();
    given["states"] = block_.graph.buffers.at("logits");
    if (block_.graph.has("wanted")) given["wanted"] = block_.graph.buffers.at("wanted");
    markov_.emplace(engine, "draft_markov", kMaxPicks, 1, given);
  }

  void start(Sequence& sequence) override {
    NeuralDrafter::start(sequence);
    block_.latency.resemble(target_.latency), reader_.latency.resemble(target_.latency);
    cache_.reuse(sequence.tokens);
  }

  void guess(const Nodes& nodes) override {
    if (!nodes[0]->parent) run_block();
    Nodes asked;
    for (Node* node : nodes) {
      if (node->depth >= scored_) continue;
      if (!markov_) node->proposals[kNeural] = guesses_in(block_.graph, node->depth);
      if (markov_) markov_->put("picks", asked.size(), node->depth), asked.push_back(node);
    }
    if (asked.empty()) return;
    const double start = now();  // DSpark adds a term for each node's own token to its depth's logits
    run_on(*markov_, asked);
    markov_seconds_ += 0.2 * (now() - start - markov_seconds_);
  }

  double step_seconds(const Nodes& nodes, int wanted) const override {
    if (nodes[0]->parent) return markov_seconds_;
    return markov_seconds_ + block_.latency.seconds(wanted + idle_rows_, cache_.length()) +
           reader_.latency.seconds(1, 0);
  }
  // What one round can write is no lag.
  double lag_seconds() override {
    if (sequence_->length() >= cache_.context) return INFINITY;
    return unread() <= kMaxPicks ? 0 : reader_.latency.prefill_seconds(unread(), 0);
  }
  void catch_up() override { reader_.read_chunk(sequence_->tokens, sequence_->length() - 1); }
  void reset() override { cache_.rewind(0); }

 private:
  int unread() const { return sequence_->length() - 1 - cache_.length(); }

  // For the first guess at a graph's latency.
  Spec with_weights(bool reads) const {
    Spec own = spec;
    const auto figure = [&](const char* key) { return spec.json.at(key).get<double>(); };
    const double width = target_.cache.state_size, skipped = trims() * (spec.vocabulary - kFrequent) * width;
    own.json["parameters"] = reads ? 2 * figure("layers") * figure("key_heads") * figure("head_size") * width
                                   : figure("parameters") - skipped;
    return own;
  }

  void run_block() {
    while (unread() > 0) catch_up();
    scored_ = std::min(depth, cache_.context - cache_.length() - idle_rows_);
    cache_.pending.clear();
    Slots rows;
    for (int slot = 0; slot < scored_ + idle_rows_; ++slot)
      rows.push_back(cache_.open(slot ? mask_ : sequence_->tokens.back(), slot - 1));
    for (int at = 0; at < scored_ && !markov_; ++at) prepare_choice(block_.graph, at, at);
    trim(block_.graph);
    block_.run(rows, {rows.begin() + idle_rows_, rows.end()});
  }

  const int idle_rows_;  // at the start of a block, which guess nothing
  const Token mask_;
  Cache cache_;
  Runner block_, reader_;
  std::optional<Graph> markov_;
  int scored_ = 0;  // depths, in this round
  double markov_seconds_ = 0;
};

}  // namespace foretree::native
