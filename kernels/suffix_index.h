// The suffix index: an online suffix automaton over tokens, with approximate counts. Both runtimes draft from it.
// runtime/drafters/lookup/automaton.py defines what it computes.
#pragma once
#include <cstdint>
#include <vector>

namespace foretree {

class SuffixIndex {
 public:
  // The longest ending of some text that occurs in the index's, followed by at least one token.
  struct Match {
    int32_t state, length;
  };
  struct Continuation {
    int32_t token;
    double share;
  };

  int length() const { return length_; }
  bool has(Match match) const { return match.state >= 0 && match.state < int(states_.size()); }
  void extend(int32_t token);
  // The match of the index's own text.
  Match ending() const { return continued({last_, length_}); }
  Match advance(Match match, int32_t token) const;
  // The tokens that followed a match: the commonest first, and then the latest.
  std::vector<Continuation> continuations(Match match, int most) const;

 private:
  struct Edge {
    int32_t token, state;
    bool operator<(int32_t other) const { return token < other; }
  };
  struct State {
    std::vector<Edge> edges;  // in the order of their tokens
    int32_t link;             // the state of its next shorter suffix
    int32_t longest, count, last_end;
  };

  int follow(int state, int32_t token) const;  // -1 if there is no such edge
  void connect(int state, int32_t token, int to);
  Match continued(Match match) const;

  std::vector<State> states_{{{}, -1, 0, 0, 0}};
  int32_t length_ = 0, last_ = 0;
};

}  // namespace foretree
