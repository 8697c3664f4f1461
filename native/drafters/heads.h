// Heads that have no cache of their own: Medusa, the MLP speculator, and Gemma 4's assistant.
#pragma once
#include "drafters/neural.h"

namespace foretree::native {

// It has a graph for each depth. An MLP's stage reads a node's token, and the state that its parent's stage left.
// Medusa's reads neither, so all nodes of one depth get the same guesses.
class StagedDrafter : public NeuralDrafter {
 public:
  StagedDrafter(Engine& engine, Runner& target, Noise& noise)
      : NeuralDrafter(engine, target, noise), is_medusa_(spec.json.at("kind") == "medusa") {
    by_level = true, most_depth = depth = std::min(depth, spec.count("stages", 64));
    for (Buffers given = shared(); int(stages_.size()) < depth; given["logits"] = stages_[0].buffers["logits"]) {
      stages_.emplace_back(engine, "stage_" + std::to_string(stages_.size()), kMaxPicks, 1, given);
    }
  }

  void guess(const Nodes& nodes) override {
    if (!nodes[0]->parent) by_depth_.clear();
    for (int stage = 0; stage < depth; ++stage) {
      const Nodes level = at_depth(nodes, stage);
      if (level.empty()) continue;
      if (!is_medusa_) {
        run(stages_[stage], level);
        continue;
      }
      if (!by_depth_.count(stage)) run(stages_[stage], {level[0]}), by_depth_[stage] = *level[0]->proposals[kNeural];
      for (Node* node : level) node->proposals[kNeural] = by_depth_[stage];
    }
  }

 private:
  void run(const Graph& graph, const Nodes& level) const {
    for (size_t row = 0; row < level.size(); ++row) {
      Node* parent = is_medusa_ ? nullptr : level[row]->parent;
      graph["states"].row<float>(row).assign(parent ? span(parent->state) : state_before_root());
    }
    run_on(graph, level);
    for (size_t row = 0; row < level.size() && graph.has("next_states"); ++row) {
      const Span<float> state = graph["next_states"].row<float>(row);
      level[row]->state.assign(state.begin(), state.end());
    }
  }

  const bool is_medusa_;
  std::deque<Graph> stages_;
  std::map<int, Guesses> by_depth_;
};

// It reads the target's cache. A row sees only the committed tokens, always from the root's position.
class AssistantDrafter : public NeuralDrafter {
 public:
  AssistantDrafter(Engine& engine, Runner& target, Noise& noise)
      : NeuralDrafter(engine, target, noise),
        layers_(engine, "draft_layers", kMaxPicks, target.cache.blocks, target.cache.buffers),
        logits_(engine, "draft_logits", kMaxPicks, 1, shared()),
        clusters_(spec.count("clusters", spec.vocabulary)),
        scored_(spec.count("scored_clusters", clusters_)) {
    by_level = true;
  }

  void guess(const Nodes& nodes) override {
    for (int stage = nodes.front()->depth; stage <= nodes.back()->depth; ++stage) {
      if (const Nodes level = at_depth(nodes, stage); !level.empty()) run(level);
    }
  }

 private:
  void run(const Nodes& level) {
    const int length = target_.cache.length();
    for (size_t row = 0; row < level.size(); ++row) {
      Node* parent = level[row]->parent;
      layers_.put("tokens", row, level[row]->token), layers_.put("positions", row, length);
      layers_.put("slots", row, length - 1);  // it has none, and its mask stays empty
      layers_["states"].row<float>(row).assign(parent ? span(parent->state) : state_before_root());
    }
    layers_.put("lengths", 0, length), layers_.put("live", 0, level.size()), layers_.put("live_picks", 0, level.size());
    layers_.run(level.size());
    if (!clusters_) trim(logits_);
    if (clusters_ && logits_.has("wanted")) logits_["wanted"].as<bool>().fill(false);
    for (size_t row = 0; row < level.size(); ++row) {
      // A row of its output is the next state, the final one, and a score for each cluster of the vocabulary.
      const Span<float> output = layers_["next_states"].row<float>(row), input = logits_["states"].row<float>(row);
      const Span<float> state = output.part(0, target_.cache.state_size);
      level[row]->state.assign(state.begin(), state.end());
      input.assign(output.part(state.size, output.size - state.size));
      if (clusters_) choose_clusters(input.part(input.size - clusters_, clusters_));
    }
    run_on(logits_, level);
  }

  // The best scores become 0, and the others minus infinity.
  void choose_clusters(Span<float> scores) const {
    Tokens best(scored_);
    if (scored_) chosen_kernels()->likeliest(scores.data, clusters_, scored_, best.data());
    scores.fill(-INFINITY);
    const int size = spec.vocabulary / clusters_;
    for (const int cluster : best) {
      scores[cluster] = 0;
      const int first = cluster * size / kPanel, last = ((cluster + 1) * size - 1) / kPanel;
      if (logits_.has("wanted")) logits_["wanted"].as<bool>().part(first, last - first + 1).fill(true);
    }
  }

  const Graph layers_, logits_;
  const int clusters_, scored_;
};

}  // namespace foretree::native
