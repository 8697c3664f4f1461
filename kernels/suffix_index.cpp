#include "suffix_index.h"

#include <algorithm>

namespace foretree {

constexpr int kCountedLinks = 12;  // exact counts would take quadratic time on repetitive text

void SuffixIndex::extend(int32_t token) {
  const int added = int(states_.size());
  ++length_;
  states_.push_back({{}, 0, length_, 0, length_});
  int state = last_;
  for (; state >= 0 && follow(state, token) < 0; state = states_[state].link) connect(state, token, added);
  if (state >= 0) {
    const int known = states_[added].link = follow(state, token), longest = states_[state].longest + 1;
    if (states_[known].longest != longest) {
      const int clone = added + 1;
      states_.push_back({states_[known].edges, states_[known].link, longest, states_[known].count, length_});
      for (; state >= 0 && follow(state, token) == known; state = states_[state].link) connect(state, token, clone);
      states_[known].link = states_[added].link = clone;
    }
  }
  state = last_ = added;
  for (int links = 0; links < kCountedLinks && state > 0; ++links, state = states_[state].link) {
    ++states_[state].count;
    states_[state].last_end = length_;
  }
}

SuffixIndex::Match SuffixIndex::advance(Match match, int32_t token) const {
  while (follow(match.state, token) < 0) {
    if (match.state == 0) return {0, 0};
    match.state = states_[match.state].link;
    match.length = states_[match.state].longest;
  }
  return continued({follow(match.state, token), match.length + 1});
}

std::vector<SuffixIndex::Continuation> SuffixIndex::continuations(Match match, int most) const {
  std::vector<Continuation> found;
  if (match.length == 0) return found;
  double total = 0;
  for (const Edge& edge : states_[match.state].edges) {
    found.push_back({edge.token, states_[edge.state].count + states_[edge.state].last_end / (2.0 * length_)});
    total += found.back().share;
  }
  const auto last = found.begin() + std::clamp(most, 0, int(found.size()));
  std::partial_sort(found.begin(), last, found.end(), [](auto& a, auto& b) { return a.share > b.share; });
  found.erase(last, found.end());
  for (Continuation& each : found) each.share /= total;
  return found;
}

int SuffixIndex::follow(int state, int32_t token) const {
  const std::vector<Edge>& edges = states_[state].edges;
  const auto edge = std::lower_bound(edges.begin(), edges.end(), token);
  return edge != edges.end() && edge->token == token ? edge->state : -1;
}

void SuffixIndex::connect(int state, int32_t token, int to) {
  std::vector<Edge>& edges = states_[state].edges;
  const auto edge = std::lower_bound(edges.begin(), edges.end(), token);
  if (edge != edges.end() && edge->token == token) {
    edge->state = to;
  } else {
    edges.insert(edge, {token, to});
  }
}

// Only the whole text's state has no edges.
SuffixIndex::Match SuffixIndex::continued(Match match) const {
  if (match.state == 0 || !states_[match.state].edges.empty()) return match;
  const int shorter = states_[match.state].link;
  return {shorter, states_[shorter].longest};
}

}  // namespace foretree
