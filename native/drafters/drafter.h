// The interface of a drafter, and the one that needs no weights.
#pragma once
#include "decoding/sequence.h"
#include "decoding/tree.h"

namespace foretree::native {

class Drafter {
 public:
  virtual ~Drafter() = default;

  // Once the target has read the prompt and chosen a token. The sequence lasts until the next start.
  virtual void start(Sequence& sequence) = 0;
  // One step, which fills these nodes' proposals. Within a round, a node's parent has been asked about before it.
  virtual void guess(const Nodes& nodes) = 0;
  // After a round: the nodes that its tokens followed, from the root on.
  virtual void observe(const Nodes&) {}
  // What `guess` would cost in a round that wants this depth; or negative, to have it timed.
  virtual double step_seconds(const Nodes&, int /*depth*/) const { return -1; }
  // What reading the text that it has missed would cost. While that is not 0, it is not asked to guess.
  virtual double lag_seconds() { return 0; }
  virtual void catch_up() {}
  virtual void reset() {}

  bool by_level = false;                               // whether a node must wait for a later step than its parent
  int most_depth = kMaxPicks - 1, depth = most_depth;  // that it can guess at, and that this round wants
  bool is_block = false;                               // whether its first step in a round pays for all those
};

// Copies what followed the longest earlier occurrence of the text's ending.
class SuffixDrafter : public Drafter {
 public:
  void start(Sequence& sequence) override { sequence_ = &sequence, index_ = {}, fidelity_ = 0, index_text(); }

  void guess(const Nodes& nodes) override {
    index_text();
    for (Node* node : nodes) {
      node->match = node->parent ? index_.advance(node->parent->match, node->token) : index_.ending();
      if (!node->match.length) continue;
      // A text that is mostly a copy soon goes back to copying after an edit.
      const double doubt = kEvenOddsLength * (1.05 - fidelity_ * fidelity_);
      for (const auto [token, share] : index_.continuations(node->match, kBranches)) {
        node->proposals[kSuffix]->push_back({token, share * node->match.length / (node->match.length + doubt)});
      }
    }
  }

  void observe(const Nodes& path) override {
    for (const Node* node : path) {
      if (const auto& own = node->proposals[kSuffix]) fidelity_ += 0.04 * (holds(*own, node->next) - fidelity_);
    }
  }
  double step_seconds(const Nodes&, int) const override { return 0; }

 private:
  static constexpr double kEvenOddsLength = 3.5;  // of a match, in a text that has copied nothing lately
  static constexpr int kBranches = 2;

  void index_text() {
    while (index_.length() < sequence_->length()) index_.extend(sequence_->tokens[index_.length()]);
  }

  Sequence* sequence_ = nullptr;
  SuffixIndex index_;
  double fidelity_ = 0;  // the share of recent tokens that it guessed
};

}  // namespace foretree::native
