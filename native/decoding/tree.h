// The draft tree: the guesses that a round grows from a sequence's last token.
#pragma once
#include <deque>

#include "decoding/cache.h"
#include "suffix_index.h"

namespace foretree::native {

enum Source { kSuffix, kNeural, kSources };

struct Guess {
  Token token;
  double chance;
  bool operator==(Token other) const { return token == other; }
};
using Guesses = std::vector<Guess>;

struct Node;
using Nodes = std::vector<Node*>;

struct Node {
  Node(Token token, int position) : token(token), position(position) {}  // a root
  Node(Token token, Node* parent)
      : token(token), parent(parent), depth(parent->depth + 1), position(parent->position + 1) {}

  Node* child(Token wanted) const {
    const auto found = std::find_if(children.begin(), children.end(), [&](Node* own) { return own->token == wanted; });
    return found == children.end() ? nullptr : *found;
  }
  // The chance that the text gets here, and goes on with none of its children.
  double promise() const { return reach * miss; }
  void update_reach() {
    for (Node* own : children) own->reach = reach * own->chance, own->update_reach();
  }

  Token token;
  Node* parent = nullptr;
  int depth = 0, position;
  Nodes children;
  std::optional<Guesses> proposals[kSources];  // of the next token, by each drafter that was asked
  double chance = 1, reach = 1;                // of being accepted: if its parent is, and at all
  double miss = 1;                             // the chance that none of its children comes next
  bool verified = false;                       // whether it gets a row in the target's pass
  int slot = -1;                               // that row
  Token next = -1;                             // what the target wrote after it
  // What the drafters need to go on from here.
  SuffixIndex::Match match{};
  Slots draft_slots;
  std::vector<float> state;
};

using Tree = std::deque<Node>;  // the root first. A node never moves

}  // namespace foretree::native
