// Tree attention: rotates queries and keys, stores the new keys and values, and attends under each row's mask.
//
// A row's result does not depend on which slots hold its ancestors. Scores are computed slot by slot; values are
// added in slot order, where a hidden slot adds an exact zero; the softmax sum takes its lanes by position.
#pragma once
#include "compute/cache.h"
#include "compute/functions.h"
#include "compute/norm.h"
#include "compute/products.h"

namespace foretree::FORETREE_SET {

// A row's path holds every slot below `dense`, some of those up to `end`, and none after.
// Its window hides those below `first`.
struct View {
  int first, dense, end;
  int length;
  const uint8_t* mask;
  bool sees(int slot) const { return slot < dense || (slot < end && mask[slot - length]); }
};

inline View view_of(const Attention& op, int row) {
  const int length = op.lengths[op.sequences[row]];
  View view = {0, length, op.slots[row] + 1, length, op.mask + size_t(row) * op.span};
  while (view.dense < view.end && view.mask[view.dense - length]) ++view.dense;
  if (op.window) {
    int left = op.window;
    for (view.first = view.end; view.first > view.dense && left;) left -= view.sees(--view.first);
    view.first = greater(0, view.first - left);
  }
  return view;
}

// Consecutive queries of one sequence. Query q of a KV head is member q % group of row q / group.
struct QueryTile {
  int first, count;
};

inline const float* head_of(const Attention& op, int row, int head) {
  return op.qkv + (size_t(row) * (op.heads + 2 * op.cache.heads) + head) * op.head_size;
}

inline void copy_head(const Attention& op, const float* from, float* to) {
  for (int d = 0; d < op.cache.head_size; d += kLanes) {
    store(to + d, load_some(from + lesser(d, op.head_size), op.head_size - d));
  }
}

inline void rotate_head(const Attention& op, int row, int head, float* to) {
  const float *from = head_of(op, row, head), *angles = op.rope + size_t(op.positions[row]) * 2 * op.pairs;
  float normalised[kMaxHead];
  if (op.head_gains) {
    const NormalisedRow values(from, op.head_size, Norm::kRms, op.epsilon);
    const float* gain = op.head_gains + (head < op.heads ? 0 : op.head_size);
    for (int d = 0; d < op.head_size; d += kLanes) {
      store(normalised + d, values.at(d) * load_some(gain + d, op.head_size - d));
    }
    from = normalised;
  }
  copy_head(op, from, to);
  for (int d = 0; d < op.pairs; d += kLanes) {
    const int count = op.pairs - d;
    const Lanes cos = load_some(angles + d, count), sin = load_some(angles + op.pairs + d, count);
    const Lanes x = load_some(from + d, count), y = load_some(from + op.pairs + d, count);
    store_some(to + d, x * cos - y * sin, count);
    store_some(to + op.pairs + d, y * cos + x * sin, count);
  }
}

template <class Element>
void store_keys_and_values(const Attention& op, int head) {
  for (int row = 0; row < op.rows; ++row) {
    float key[kMaxHead], value[kMaxHead];
    rotate_head(op, row, op.heads + head, key);
    copy_head(op, head_of(op, row, op.heads + op.cache.heads + head), value);
    HeadCache<Element>(op.cache, op.sequences[row], head).put(op.slots[row], key, value);
  }
}

// Turns the scores from `start` up to `slots` into weights, and returns their sum.
inline float softmax_weights(float* scores, int start, int slots, const View& view, float scale, float cap) {
  if (cap) {
    for (int slot = start; slot < slots; slot += kLanes)
      store(scores + slot, soft_cap(load(scores + slot) * splat(scale), cap));
    scale = 1;
  }
  for (int slot = start; slot < view.first; ++slot) scores[slot] = -kInfinity;
  for (int slot = greater(start, view.dense); slot < slots; ++slot) {
    if (!view.sees(slot)) scores[slot] = -kInfinity;
  }
  Lanes largest = splat(-kInfinity), total = splat(0);
  for (int slot = start; slot < slots; slot += kLanes) largest = max(load(scores + slot), largest);
  const Lanes peak = splat(max_of(largest));
  const int whole = view.dense / kLanes * kLanes;
  for (int slot = start; slot < slots; slot += kLanes) {
    const Lanes weights = exp((load(scores + slot) - peak) * splat(scale));
    store(scores + slot, weights);
    if (slot < whole) total = total + weights;
  }
  float sums[kLanes];
  store(sums, total);
  for (int slot = whole, position = 0; slot < view.end; ++slot) {
    if (view.sees(slot)) sums[position++ % kLanes] += slot < start ? 0 : scores[slot];
  }
  return sum_of(load(sums));
}

template <class Element, int Count>
__attribute__((noinline)) void attend(const Attention& op, const View* views, int key_head, int first) {
  const int group = op.heads / op.cache.heads, size = op.cache.head_size, strips = size / kPanel;
  const HeadCache<Element> cache(op.cache, op.sequences[first / group], key_head);
  const auto row_of = [&](int query) { return (first + query) / group; };
  const auto head_of = [&](int query) { return key_head * group + (first + query) % group; };
  int start = views[row_of(0)].first, end = 0;
  for (int q = 0; q < Count; ++q)
    start = lesser(start, views[row_of(q)].first), end = greater(end, views[row_of(q)].end);
  const int first_block = start / kBlock, blocks = divide_up(end, kBlock);

  const size_t stride = size_t(blocks) * kBlock + kLanes;
  auto* queries = static_cast<float*>(scratch(Scratch::kTask, Count * (2 * size + stride) * sizeof(float)));
  auto* outputs = reinterpret_cast<PanelRow*>(queries + Count * size);  // [strip][query]
  float* scores = queries + 2 * Count * size;
  for (int q = 0; q < Count; ++q) rotate_head(op, row_of(q), head_of(q), queries + q * size);
  const auto prefetch = [](const Element* from) { return Prefetch{reinterpret_cast<uintptr_t>(from), 64}; };

  for (int block = first_block; block < blocks; ++block) {
    PanelRow sums[Count] = {};
    const Element* next = block + 1 < blocks ? cache.keys(block + 1) : cache.values(first_block, 0);
    float_product<Count>(sums, queries, size, cache.keys(block), op.head_size, prefetch(next));
    FORETREE_UNROLL
    for (int q = 0; q < Count; ++q) {
      store(scores + q * stride + block * kBlock, sums[q][0]);
      store(scores + q * stride + block * kBlock + kLanes, sums[q][1]);
    }
  }

  float totals[Count];
  for (int q = 0; q < Count; ++q) {
    totals[q] =
        softmax_weights(scores + q * stride, first_block * kBlock, blocks * kBlock, views[row_of(q)], op.scale, op.cap);
  }

  std::memset(static_cast<void*>(outputs), 0, Count * size * sizeof(float));
  for (int block = first_block; block < blocks; ++block) {
    for (int strip = 0; strip < strips; ++strip) {
      // After the last block comes the next head's first, which this thread is likely to take.
      const Element* next = block + 1 < blocks ? cache.values(block + 1, strip) : cache.values(first_block, strip);
      Prefetch ahead = prefetch(next);
      if (block + 1 == blocks) ahead.address += size * kBlock * sizeof(Element);
      float_product<Count>(outputs + strip * Count, scores + block * kBlock, stride, cache.values(block, strip),
                           lesser(kBlock, end - block * kBlock), ahead);
    }
  }

  for (int q = 0; q < Count; ++q) {
    float* to = op.output + (size_t(row_of(q)) * op.heads + head_of(q)) * op.head_size;
    for (int d = 0; d < op.head_size; d += kLanes) {
      const Lanes sum = outputs[d / kPanel * Count + q][d / kLanes % 2];
      store_some(to + d, sum / splat(totals[q]) + splat(0), op.head_size - d);  // adding 0 turns -0 into 0
    }
  }
}

template <class Element>
void attend_all(const Attention& op, const Pool& pool) {
  const int heads = op.cache.heads, group = op.heads / heads;
  auto* views = static_cast<View*>(scratch(Scratch::kShared, op.rows * (sizeof(View) + group * sizeof(QueryTile))));
  auto* tiles = reinterpret_cast<QueryTile*>(views + op.rows);
  int tile_count = 0;
  for (int start = 0, row = 0; row < op.rows; ++row) {
    views[row] = view_of(op, row);
    if (row + 1 < op.rows && op.sequences[row + 1] == op.sequences[row]) continue;
    const Pieces pieces((row + 1 - start) * group, kFloatRows);
    for (int p = 0; p < pieces.pieces; ++p) tiles[tile_count++] = {start * group + pieces.start(p), pieces.size(p)};
    start = row + 1;
  }
  const auto attend_tile = [&](int head, int tile) {
    with_constant<kFloatRows>(tiles[tile].count,
                              [&](auto count) { attend<Element, count.value>(op, views, head, tiles[tile].first); });
  };
  if (tile_count == 1 || heads >= 16) {
    // A head stays with one thread, and its new keys in that thread's cache.
    for_each(pool, true, heads, [&](int head) {
      store_keys_and_values<Element>(op, head);
      for (int tile = 0; tile < tile_count; ++tile) attend_tile(head, tile);
    });
  } else {
    for_each(pool, op.rows * heads >= 64, heads, [&](int head) { store_keys_and_values<Element>(op, head); });
    for_each(pool, true, heads * tile_count, [&](int task) { attend_tile(task / tile_count, task % tile_count); });
  }
}

inline void attention(const Attention& op, const Pool& pool) {
  op.cache.fp16 ? attend_all<uint16_t>(op, pool) : attend_all<float>(op, pool);
}

}  // namespace foretree::FORETREE_SET
