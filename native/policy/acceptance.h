// Turns drafters' own estimates into acceptance rates, and learns from each round how. For each set of drafters that
// spoke at a node there is an online softmax regression over their guesses and "none of these", as in
// runtime/policy/acceptance.py.
#pragma once
#include <array>
#include <numeric>

#include "decoding/sequence.h"
#include "decoding/tree.h"

namespace foretree::native {

constexpr double kLeastChance = 0.005;  // of a guess, and of all being wrong, so that a child ranks below its parent

class Acceptance {
 public:
  // Gives the node's children their chances.
  void rate(Node& node, Sequence& sequence) {
    const std::vector<double> odds = odds_of(features_of(node, sequence), regression_for(node, sequence));
    const double total = std::accumulate(odds.begin(), odds.end(), 1e-30);
    node.miss = std::max(kLeastChance, 1 / (1 + total));
    for (size_t at = 0; at < odds.size(); ++at) node.children[at]->chance = odds[at] * (1 - node.miss) / total;
    node.update_reach();
  }

  // One step of Newton's method, on the token that followed the node.
  void learn(const Node& node, Sequence& sequence) {
    if (node.children.empty()) return;
    Regression& own = regression_for(node, sequence);
    const std::vector<Vector> features = features_of(node, sequence);
    const std::vector<double> odds = odds_of(features, own);
    const double total = std::accumulate(odds.begin(), odds.end(), 1.0);
    Vector mean{}, step{};
    for (size_t at = 0; at < odds.size(); ++at) {
      add(mean, odds[at] / total, features[at]);
      add(step, (node.children[at]->token == node.next) - odds[at] / total, features[at]);
    }
    for (int i = 0; i < kSize; ++i) {
      for (double& entry : own.evidence[i]) entry *= 0.997;
      for (size_t at = 0; at < odds.size(); ++at)
        add(own.evidence[i], features[at][i] * odds[at] / total, features[at]);
      add(own.evidence[i], -mean[i], mean);
    }
    std::array<Vector, kSize> system = own.evidence;
    for (int i = 0; i < kSize; ++i) system[i][i] += kPrecisions[i];
    for (int pivot = 0; pivot < kSize; ++pivot) {  // it is positive definite, so rows need no exchange
      for (int i = 0; i < kSize; ++i) {
        const double factor = i == pivot ? 0 : system[i][pivot] / system[pivot][pivot];
        add(system[i], -factor, system[pivot]), step[i] -= factor * step[pivot];
      }
    }
    for (int i = 0; i < kSize; ++i) own.weights[i] += std::clamp(step[i] / system[i][i], -1.0, 1.0);
  }

 private:
  // Then, for each drafter: its log-odds, and whether it proposes the token.
  enum { kBias, kNoise, kFirstDrafter, kSize = kFirstDrafter + 2 * kSources };
  using Vector = std::array<double, kSize>;
  static constexpr Vector kPrecisions = {1, 20, 20, 1.5, 20, 1.5};  // of the prior on the weights
  struct Regression {
    Vector weights;
    std::array<Vector, kSize> evidence;
  };

  static void add(Vector& sum, double factor, const Vector& term) {
    for (int i = 0; i < kSize; ++i) sum[i] += factor * term[i];
  }
  static bool spoke(const Node& node, int source) { return node.proposals[source] && !node.proposals[source]->empty(); }

  Regression& regression_for(const Node& node, const Sequence& sequence) {
    const bool copies = spoke(node, kSuffix), drafts = spoke(node, kNeural), filters = sequence.options.filters();
    const double support = 1.2, trusts = copies + 5 * drafts;
    // A draft has seen the noise. Under a filter, a guess that owes its lead to that is likely to be cut.
    const double noise = !drafts ? 0.6 : filters ? -0.4 : 0.1;
    const double bias = -support - 0.3 * (copies && drafts) + 0.56 * (drafts && filters);
    const Regression first = {{bias, noise, std::sqrt(1 / trusts), support, std::sqrt(5 / trusts), support}, {}};
    return regressions_.try_emplace({copies, drafts, filters, sequence.options.temperature > 0}, first).first->second;
  }

  // Of each child.
  static std::vector<Vector> features_of(const Node& node, Sequence& sequence) {
    // Otherwise the noise could only upset the order of guesses that already hold it.
    const bool weighs_noise = sequence.options.temperature && (sequence.options.filters() || spoke(node, kSuffix));
    std::vector<Vector> features;
    for (const Node* child : node.children) {
      Vector& own =
          features.emplace_back(Vector{1, weighs_noise ? sequence.noise.at(node.position + 1)[child->token] : 0});
      for (int source = 0; source < kSources; ++source) {
        if (!spoke(node, source)) continue;
        double rest = 1, chance = 0;
        for (const Guess& guess : *node.proposals[source]) {
          rest -= guess.chance, chance += guess.chance * (guess == child->token);
        }
        if (!chance) continue;
        own[kFirstDrafter + 2 * source] = std::log(chance / std::max(kLeastChance, rest));
        own[kFirstDrafter + 2 * source + 1] = 1;
      }
    }
    return features;
  }

  static std::vector<double> odds_of(const std::vector<Vector>& features, const Regression& regression) {
    std::vector<double> odds;
    for (const Vector& own : features) {
      odds.push_back(
          std::exp(std::min(30.0, std::inner_product(own.begin(), own.end(), regression.weights.begin(), 0.0))));
    }
    return odds;
  }

  std::map<std::array<bool, 4>, Regression> regressions_;
};

}  // namespace foretree::native
