// Drafters that keep a cache of the text, and extend it by the nodes of a tree: a draft model, PARD, EAGLE and MTP.
#pragma once
#include "drafters/neural.h"

namespace foretree::native {

class ModelDrafter : public NeuralDrafter {
 public:
  ModelDrafter(Engine& engine, Runner& target, Noise& noise)
      : NeuralDrafter(engine, target, noise),
        cache(engine, "draft", std::min(target.cache.context, spec.context), false),
        runner(engine, "draft", spec, cache, shared()) {}

  void start(Sequence& sequence) override {
    NeuralDrafter::start(sequence);
    runner.latency.resemble(target_.latency);
    text_.clear(), spelled_ = first_;
    cache.reuse(text());
  }

  void guess(const Nodes& nodes) override {
    Slots rows, picked;
    Nodes asked;
    for (Node* node : nodes) {
      Tokens pieces;
      if (!node->parent) {
        cache.pending.clear();
        pieces.assign(text().begin() + cache.length(), text().end());
      } else if (!node->parent->draft_slots.empty()) {
        spell(node->token, pieces);
      }
      if (pieces.empty()) continue;
      int slot = node->parent ? node->parent->draft_slots.back() : -1;
      const int end = cache.length() + (slot < 0 ? 0 : cache.pending[slot].depth + 1) + pieces.size();
      if (end > cache.context || cache.pending.size() + pieces.size() > kMaxRows) continue;
      for (const Token piece : pieces)
        rows.push_back(slot = cache.open(piece, slot)), node->draft_slots.push_back(slot);
      prepare_choice(runner.graph, asked.size(), node->depth);
      asked.push_back(node), picked.push_back(slot);
    }
    if (!asked.empty()) runner.run(rows, picked);
    for (size_t row = 0; row < asked.size(); ++row) take_outputs(*asked[row], row);
  }

  void observe(const Nodes& path) override {
    Slots slots;
    for (const Node* node : path) slots.insert(slots.end(), node->draft_slots.begin(), node->draft_slots.end());
    cache.commit(slots);
  }

  // Tokens that it has not read are left out: they cost the same whenever they are.
  double step_seconds(const Nodes& nodes, int) const override {
    return runner.latency.seconds(nodes.size(), cache.length());
  }

  double lag_seconds() override {
    const int length = text().size(), unread = length - cache.length();
    if (length > cache.context) return INFINITY;
    return unread <= kMostInline ? 0 : runner.latency.prefill_seconds(unread, length - unread / 2);
  }

  // In even chunks, so that no remainder is left to slow the first round down.
  void catch_up() override {
    const int unread = text().size() - 1 - cache.length(), chunks = (unread + kMaxRows - 1) / kMaxRows;
    runner.read_chunk(text_, cache.length() + (unread + chunks - 1) / chunks);
  }
  void reset() override { cache.rewind(0); }

  Cache cache;
  Runner runner;

 protected:
  virtual void take_outputs(Node& node, size_t row) { node.proposals[kNeural] = guesses_in(runner.graph, row); }

  int first_ = 0;  // the token of the sequence with which its text begins

 private:
  static constexpr int kMostInline = 16;  // unread tokens that simply join a round's first step

  const Tokens& text() {
    while (spelled_ < sequence_->length()) spell(sequence_->tokens[spelled_++], text_);
    return text_;
  }

  Tokens text_;
  int spelled_ = 0;  // of the sequence's tokens
};

// A draft model that was taught to fill masks, so that one pass guesses for every depth.
class PardDrafter : public ModelDrafter {
 public:
  PardDrafter(Engine& engine, Runner& target, Noise& noise)
      : ModelDrafter(engine, target, noise), mask_(spec.count("mask_token", spec.vocabulary - 1)) {
    most_depth = depth = 8, is_block = true;  // what the published models were trained for
  }

  void guess(const Nodes& nodes) override {
    if (!nodes[0]->parent) {
      Tree masks;  // they are nobody's children, so they are never committed
      Nodes chain = {nodes[0]};
      while (int(chain.size()) < depth) chain.push_back(&masks.emplace_back(mask_, chain.back()));
      ModelDrafter::guess(chain);
      by_depth_.clear();
      for (const Node* node : chain) by_depth_.push_back(node->proposals[kNeural].value_or(Guesses()));
    }
    for (Node* node : nodes) node->proposals[kNeural] = span(by_depth_)[node->depth];
  }
  double step_seconds(const Nodes& nodes, int wanted) const override {
    return nodes[0]->parent ? 0 : runner.latency.seconds(wanted, cache.length());
  }

 private:
  Token mask_;
  std::vector<Guesses> by_depth_;
};

// EAGLE-1, 2 and 3, and MTP. A row is a token with the hidden state before it: the target's, or else its own.
class EagleDrafter : public ModelDrafter {
 public:
  EagleDrafter(Engine& engine, Runner& target, Noise& noise) : ModelDrafter(engine, target, noise) {
    by_level = true, first_ = 1;
    runner.complete_inputs = [this](const Slots& rows) {
      for (size_t row = 0; row < rows.size(); ++row) {
        const Cache::Pending& own = cache.pending[rows[row]];
        const int position = cache.length() + own.depth;
        const bool is_known = position < target_.cache.length();
        runner.graph["states"].row<float>(row).assign(is_known ? target_.cache.state(position)
                                                               : span(predicted_[own.parent]));
      }
    };
  }

  void start(Sequence& sequence) override {
    if (std::exchange(lead_, sequence.tokens[0]) != sequence.tokens[0]) reset();  // every state depends on it
    ModelDrafter::start(sequence);
  }
  void guess(const Nodes& nodes) override { trim(runner.graph), ModelDrafter::guess(nodes); }
  // Accepted guesses run again, with the target's own states.
  void observe(const Nodes& path) override { ModelDrafter::observe({path[0]}); }
  double step_seconds(const Nodes&, int) const override { return -1; }

 private:
  void take_outputs(Node& node, size_t row) override {
    ModelDrafter::take_outputs(node, row);
    const Span<float> state = runner.graph["next_states"].row<float>(row);
    predicted_[node.draft_slots.back()].assign(state.begin(), state.end());
  }

  Token lead_ = -1;
  std::map<int, std::vector<float>> predicted_;  // by pending slot
};

}  // namespace foretree::native
