// Decides each round's tree, for the most tokens a second. Time has a price: the tokens that a second earns on average.
// Rows and drafting steps are taken while their expected tokens exceed that. It follows runtime/policy, whose
// constants.py explains the figures; none of them is a time, so none stands for one machine.
#pragma once
#include "decoding/latency.h"
#include "drafters/drafter.h"
#include "policy/acceptance.h"

namespace foretree::native {

class Planner {
 public:
  // The second drafter may be null.
  Planner(const Latency& latency, Drafter* suffix, Drafter* neural) : latency_(latency), members_{{suffix}, {neural}} {}

  void start(Sequence& sequence) {
    sequence_ = &sequence, tokens_per_round_ = 1;
    for (Member& own : members_) {
      if (own.drafter) own.drafter->start(sequence);
      own.judged = 0, own.accuracy += 0.5 * std::max(0.0, kHopedAccuracy - own.accuracy);
    }
    // Another text may go better or worse. A rise comes out of a reserve, or each of many short answers could lose.
    const double change = (kAllowance - balance_) / 2;
    balance_ += std::min(change, 0.0), forgiven_ = std::max(change, 0.0);
  }

  // Lets the draft read a chunk of what it has missed, if the rest of the request should repay that.
  bool catch_up() {
    const Member& own = members_[kNeural];
    const int length = sequence_->length();
    const double lag = own.drafter && balance_ >= 0 ? own.drafter->lag_seconds() : 0;
    if (!lag) return false;
    const double plain = latency_.seconds(1, length);
    double best = plain, tokens = 1;  // the seconds of a token, in the best short chain
    Node root(0, length - 1);
    for (int depth = 1; depth <= std::min(3, own.drafter->most_depth); ++depth) {
      const double drafting = step_seconds(own, {&root}, depth) * (own.drafter->is_block ? 1 : depth);
      best =
          std::min(best, (latency_.seconds(depth + 1, length) + drafting) / (tokens += std::pow(own.accuracy, depth)));
    }
    const double left =
        std::min<double>(sequence_->room() - 1, std::max<double>(output_length_, sequence_->output().size));
    // Trees earn more than chains, and a next turn reuses what was read. Where copying already pays, a draft adds less.
    if (!(lag < 1.6 * (plain - best) * left / std::pow(tokens_per_round_, 2))) return false;
    return own.drafter->catch_up(), true;
  }

  // Grows the tree from its root, and marks the nodes that get a row.
  void plan(Tree& tree) {
    began_ = now(), row_seconds_ = planning_seconds_ = 0;
    const double paid = std::min(forgiven_, reserve_);
    forgiven_ -= paid, reserve_ = std::min(kAllowance, reserve_ - paid + 0.01), balance_ += 0.005 + paid;
    const int length = tree[0].position;
    plain_seconds_ = latency_.seconds(1, length);
    if (balance_ < 0 || !latency_.has_timed(1)) return;
    price_ = std::max(1.0, spent_ ? worth_ / spent_ : 1.5) / plain_seconds_;
    row_prices_.clear();
    for (int rows = 1; rows <= kMaxPicks; ++rows) {
      const double further = latency_.hoped_seconds(rows, length) - plain_seconds_;
      if (on_probation() && rows > 2 && further > 0.1 * plain_seconds_) break;
      row_prices_.push_back(price_ * further + 0.02 * (rows - 1));  // however flat the latency is, a row is not free
    }
    const bool is_ready = members_[kNeural].drafter && !members_[kNeural].drafter->lag_seconds();
    if (is_ready) size_block(members_[kNeural], tree[0]);
    while (tree.size() < 8 * kMaxPicks && (grow(tree, kSuffix) || (is_ready && grow(tree, kNeural)))) continue;
    const Nodes chosen = best_nodes(tree);
    for (Node* node : chosen) node->verified = true;
    row_seconds_ = latency_.seconds(chosen.size() + 1, length) - plain_seconds_, planning_seconds_ = now() - began_;
  }

  // `path` has the nodes that the round's tokens followed.
  void learn(const Nodes& path) {
    const double start = now(), tokens = path.size();
    for (const Node* node : path) acceptance_.learn(*node, *sequence_);
    for (int source = 0; source < kSources && members_[source].drafter; ++source) {
      Member& own = members_[source];
      for (const Node* node : path) {
        if (const auto& guesses = node->proposals[source]) {
          const bool is_right = !guesses->empty() && guesses->front() == node->next;
          own.accuracy += std::max(0.03, 1.0 / (++own.judged + 4)) * (is_right - own.accuracy);
        }
      }
      // Left out, it slowly regains the benefit of the doubt.
      if (!path[0]->proposals[source]) own.accuracy += 0.003 * (kHopedAccuracy - own.accuracy), own.seconds *= 0.99;
      own.drafter->observe(path);
    }
    tokens_per_round_ += 0.3 * (tokens - tokens_per_round_);
    if (planning_seconds_) worth_ = 0.98 * worth_ + plain_seconds_ * tokens, spent_ = 0.98 * spent_ + now() - began_;
    const double cost = (planning_seconds_ + row_seconds_ + now() - start) / plain_seconds_;
    balance_ = std::min(kMostBalance, balance_ + tokens - 1 - (planning_seconds_ ? cost : 0));
  }

  void finish() {
    const double length = sequence_->output().size;
    const std::string_view reason = sequence_->finish_reason;
    if (reason == "stop") output_length_ += 0.1 * (std::min(length, 512.0) - output_length_);
    if (reason == "length") output_length_ = std::max(output_length_, std::min(length, kFirstOutputLength));
  }

 private:
  static constexpr double kAllowance = 1.5,
                          kMostBalance = 6;  // passes that drafting may lose at first, and from its best
  static constexpr double kHopedAccuracy = 0.65, kFirstOutputLength = 128;
  static constexpr size_t kNodesPerStep = 6;

  struct Member {
    Drafter* drafter;
    double accuracy = kHopedAccuracy;  // of its first guess
    int judged = 0;                    // guesses, in this request
    double seconds = 0;                // of a step, if it cannot say so itself
    double later_gain = 0;             // tokens that this round's block should earn beyond its first depth
  };

  // After a loss, rounds are kept cheap, so that a few unlucky ones cannot use up the allowance.
  bool on_probation() const { return balance_ < 1.4; }

  static double step_seconds(const Member& own, const Nodes& nodes, int depth) {
    const double stated = own.drafter->step_seconds(nodes, depth);
    return stated < 0 ? own.seconds : stated;
  }

  // Each depth of a block costs a row of its pass, and earns the tokens that are accepted there.
  void size_block(Member& own, Node& root) const {
    if (!own.drafter->is_block) return;
    const int most = on_probation() ? 1 : own.drafter->most_depth;
    const double row_price = row_prices_.back() / (row_prices_.size() - 1);
    std::tuple<double, int, double> best(-INFINITY, 1, 0);
    double later = 0;
    for (int depth = 1; depth <= most; later += std::pow(own.accuracy, ++depth) - row_price / 2) {
      best = std::max(best, {later - price_ * step_seconds(own, {&root}, depth), depth, later});
    }
    std::tie(std::ignore, own.drafter->depth, own.later_gain) = best;
  }

  // The guesses to verify, likeliest first: the count whose expected tokens most exceed its price.
  Nodes best_nodes(Tree& tree) const {
    Nodes nodes;
    for (size_t at = 1; at < tree.size(); ++at) nodes.push_back(&tree[at]);
    std::stable_sort(nodes.begin(), nodes.end(), [](Node* left, Node* right) { return left->reach > right->reach; });
    std::pair<double, size_t> best(0, 0);
    double tokens = 0;
    for (size_t count = 1; count <= nodes.size() && count < row_prices_.size(); ++count) {
      best = std::max(best, {(tokens += nodes[count - 1]->reach) - row_prices_[count], count});
    }
    nodes.resize(best.second);
    return nodes;
  }

  // The reach that a new node needs to get a row: by paying for one more, or by displacing the least likely.
  double margin_of(Tree& tree) const {
    const Nodes chosen = best_nodes(tree);
    double margin = chosen.empty() ? 1 : chosen.back()->reach;
    for (size_t rows = 1; rows <= 4 && chosen.size() + rows < row_prices_.size();
         ++rows) {  // a step's rows share its price
      margin = std::min(margin, (row_prices_[chosen.size() + rows] - row_prices_[chosen.size()]) / rows);
    }
    return margin;
  }

  // The most promising nodes that this drafter has not been asked about, with any such ancestors, by depth.
  Nodes frontier(Tree& tree, Source source, double margin) const {
    const Drafter& drafter = *members_[source].drafter;
    const int deepest = std::min({drafter.depth, sequence_->room() - 1, on_probation() ? 1 : kMaxPicks});
    Nodes promising, nodes;
    for (Node& node : tree) {
      const bool is_open = !node.proposals[source] && node.depth < deepest;
      if (is_open && node.reach >= std::max(0.1, margin) && node.promise() >= 0.04) promising.push_back(&node);
    }
    std::stable_sort(promising.begin(), promising.end(),
                     [](Node* left, Node* right) { return left->promise() > right->promise(); });
    promising.resize(std::min(promising.size(), kNodesPerStep));
    for (Node* node : promising) {
      Nodes needed;
      for (; node && !node->proposals[source]; node = node->parent) {
        if (drafter.by_level) needed.clear();
        if (!holds(nodes, node)) needed.push_back(node);
      }
      if (nodes.size() + needed.size() <= kMaxPicks) nodes.insert(nodes.end(), needed.begin(), needed.end());
    }
    std::stable_sort(nodes.begin(), nodes.end(), [](Node* left, Node* right) { return left->depth < right->depth; });
    return nodes;
  }

  bool is_worth_a_step(const Member& own, const Nodes& nodes, double margin) const {
    const double cost = price_ * step_seconds(own, nodes, own.drafter->depth);
    double gain = 0;
    for (const Node* node : nodes) {
      // A better guess can take the row of a worse one. Otherwise only a good one gets a row: its chance is taken to be
      // Beta(1, b), with a mean that is lower where others are unsure.
      const auto has_row = [&](const Node* child) { return child->reach >= margin; };
      const double bar = std::any_of(node->children.begin(), node->children.end(), has_row) ? 0 : margin / node->reach;
      const double mean = own.accuracy * std::pow(node->miss, 0.75);
      gain += node->reach * mean * std::pow(std::max(0.0, 1 - bar), 1 / std::max(mean, 1e-3));
    }
    return cost < 0.01 || (1 + 0.15 * own.accuracy) * gain + (nodes[0]->parent ? 0 : own.later_gain) > cost;
  }

  // One drafting step, if it pays.
  bool grow(Tree& tree, Source source) {
    Member& own = members_[source];
    const double margin = margin_of(tree), start = now();
    const Nodes nodes = frontier(tree, source, margin);
    if (nodes.empty() || !is_worth_a_step(own, nodes, margin)) return false;
    for (Node* node : nodes) node->proposals[source].emplace();
    own.drafter->guess(nodes);
    for (Node* node : nodes) {
      Guesses& guesses = *node->proposals[source];
      const auto is_void = [&](Guess guess) {
        return !(guess.chance >= kLeastChance) || !sequence_->is_token(guess.token);
      };
      guesses.erase(std::remove_if(guesses.begin(), guesses.end(), is_void), guesses.end());
      for (Guess& guess : guesses) {
        guess.chance = std::min(guess.chance, 1.0);
        if (!node->child(guess.token)) node->children.push_back(&tree.emplace_back(guess.token, node));
      }
      if (!guesses.empty()) acceptance_.rate(*node, *sequence_);
    }
    own.seconds += 0.2 * (now() - start - own.seconds);
    return true;
  }

  const Latency& latency_;
  Member members_[kSources];
  Acceptance acceptance_;
  Sequence* sequence_ = nullptr;
  double balance_ = kAllowance, reserve_ = kAllowance, forgiven_ = 0;  // passes that drafting may still lose, or regain
  double worth_ = 0, spent_ = 0;  // what recent rounds' tokens would have taken in plain decoding, and did take
  double output_length_ = kFirstOutputLength, tokens_per_round_ = 1;
  // Of this round.
  double began_ = 0, plain_seconds_ = 0, planning_seconds_ = 0, row_seconds_ = 0, price_ = 0;
  std::vector<double> row_prices_;  // in tokens, by the count of guesses
};

}  // namespace foretree::native
