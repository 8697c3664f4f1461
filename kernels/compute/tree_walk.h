// The order in which a recurrence visits one sequence's tree, and the copies of the state that it needs on the way.
#pragma once
#include "kernels.h"

namespace foretree::FORETREE_SET {

// One sweep over a state. Copy 0 is the committed state.
struct Sweep {
  int from, to;
  int slot;   // whose update is applied on the way, or -1
  int row;    // of that slot, or -1 if an earlier pass left its update in the stash
  int probe;  // the row that reads the result, or -1
};

// A row only reads its parent's state, so a leaf's own is never made, and a chain needs one copy.
class TreeWalk {
 public:
  static size_t most_sweeps(const Trees& trees) { return size_t(trees.span) + trees.rows + 1; }

  const int32_t* replay;
  int replayed;  // slots of the replay that come before the sweeps
  int count = 0, copies = 1;
  Sweep* sweeps;

  TreeWalk(const Trees& trees, int sequence, Sweep* room)
      : replay(trees.replay + size_t(sequence) * trees.span), replayed(trees.replay_counts[sequence]), sweeps(room) {
    if (replayed) sweeps[count++] = {0, 0, replay[--replayed], -1, -1};  // the root can share this one
    Slots slots;
    for (int row = 0; row < trees.rows; ++row) {
      if (trees.sequences[row] == sequence) slots.add(trees, row);
    }
    for (int row = 0; row < trees.rows; ++row) {
      if (trees.sequences[row] != sequence) continue;
      const int parent = slots.at[trees.slot_of(row)].parent, copy = state_after(slots, parent);
      if (!count || sweeps[count - 1].to != copy || sweeps[count - 1].probe >= 0) {
        sweeps[count++] = {copy, copy, -1, -1, -1};
      }
      sweeps[count - 1].probe = row;
      slots.release(parent);
    }
  }

 private:
  static constexpr int kUnknown = -2;

  struct Slots {
    struct {
      int parent = kUnknown, row = -1, readers = 0, copy = 0;
    } at[kMaxSpan];
    int free[kMaxSpan], free_count = 0;

    // Counts the row as a reader of its parent's state, and each ancestor that has become needed as one of its own.
    void add(const Trees& trees, int row) {
      int slot = trees.slot_of(row);
      at[slot].row = row;
      do {
        if (at[slot].parent == kUnknown) at[slot].parent = trees.before(row, slot);
        slot = at[slot].parent;
      } while (slot >= 0 && !at[slot].readers++);
    }
    void release(int slot) {
      if (slot >= 0 && !--at[slot].readers) free[free_count++] = at[slot].copy;
    }
  };

  int state_after(Slots& slots, int slot) {
    if (slot < 0) return 0;
    auto& own = slots.at[slot];
    if (!own.copy) {
      const int from = state_after(slots, own.parent);
      slots.release(own.parent);
      own.copy = slots.free_count ? slots.free[--slots.free_count] : copies++;
      sweeps[count++] = {from, own.copy, slot, own.row, -1};
    }
    return own.copy;
  }
};

}  // namespace foretree::FORETREE_SET
