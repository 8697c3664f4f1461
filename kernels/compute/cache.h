// The KV cache: where a slot's key and value lie, storing them, and moving them.
#pragma once
#include "kernels.h"
#include "simd/lanes.h"

namespace foretree::FORETREE_SET {

// One head of one sequence. A block holds keys as [dimension][slot], then values as [strip][slot][32 dimensions]:
// each is the right-hand side of a float_product.
template <class Element>
class HeadCache {
 public:
  HeadCache(const Cache& cache, int sequence, int head)
      : size_(cache.head_size), block_stride_(size_t(cache.heads) * 2 * size_ * kBlock) {
    first_ = static_cast<Element*>(cache.data) + size_t(sequence) * cache.blocks * block_stride_ +
             size_t(head) * 2 * size_ * kBlock;
  }
  Element* keys(int block) const { return first_ + block * block_stride_; }
  Element* values(int block, int strip) const { return keys(block) + (size_ + strip * kPanel) * kBlock; }

  // Clamped, because masked slots are multiplied by zero and so must stay finite.
  void put(int slot, const float* key, const float* value) const {
    const float bound = sizeof(Element) == 2 ? 65504.f : 0x1p120f;
    for (int d = 0; d < size_; d += kLanes) {
      Element narrow[kLanes];
      store(narrow, clamp(load(key + d), bound));
      for (int i = 0; i < kLanes; ++i) key_at(slot, d + i) = narrow[i];
      store(value_at(slot, d), clamp(load(value + d), bound));
    }
  }
  void move(int from, int to) const {
    for (int d = 0; d < size_; ++d) key_at(to, d) = key_at(from, d);
    for (int d = 0; d < size_; d += kPanel) std::memmove(value_at(to, d), value_at(from, d), kPanel * sizeof(Element));
  }

 private:
  Element& key_at(unsigned slot, int d) const { return keys(slot / kBlock)[d * kBlock + slot % kBlock]; }
  Element* value_at(unsigned slot, unsigned d) const {
    return values(slot / kBlock, d / kPanel) + slot % kBlock * kPanel + d % kPanel;
  }
  int size_;
  size_t block_stride_;
  Element* first_;
};

template <class Element>
void commit_moves(const Commit& op) {
  for (int head = 0; head < op.cache.heads; ++head) {
    for (const int32_t* move = op.moves; move < op.moves + 3 * op.count; move += 3) {
      HeadCache<Element>(op.cache, move[0], head).move(move[1], move[2]);
    }
  }
}

inline void commit(const Commit& op) { op.cache.fp16 ? commit_moves<uint16_t>(op) : commit_moves<float>(op); }

}  // namespace foretree::FORETREE_SET
