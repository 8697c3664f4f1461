// Dividing work among register tiles and threads.
#pragma once
#include "kernels.h"

namespace foretree::FORETREE_SET {

constexpr int divide_up(int count, int size) { return (count + size - 1) / size; }

// Cuts `count` items into the fewest pieces of at most `most`, as even as can be.
struct Pieces {
  int count, pieces;
  Pieces(int count, int most) : count(count), pieces(divide_up(count, most)) {}
  int start(int piece) const { return int(int64_t(count) * piece / pieces); }
  int size(int piece) const { return start(piece + 1) - start(piece); }
};

// Waking the other threads costs more than a small job saves, hence `shared`.
template <class Task>
void for_each(const Pool& pool, bool shared, int count, Task task) {
  if (shared && count > 1) {
    pool.run(pool.context, [](void* data, size_t index) { (*static_cast<Task*>(data))(int(index)); }, count, &task);
  } else {
    for (int index = 0; index < count; ++index) task(index);
  }
}

// For work within a task.
constexpr Pool kAlone = {[](const void*, void (*task)(void*, size_t), size_t count, void* data) {
                           for (size_t index = 0; index < count; ++index) task(data, index);
                         },
                         nullptr, 1};

// Asks for memory ahead of a loop. An integer, since it may run past the end of the data.
struct Prefetch {
  uintptr_t address;
  uintptr_t stride;
  void next() {
    __builtin_prefetch(reinterpret_cast<const void*>(address));
    address += stride;
  }
};

}  // namespace foretree::FORETREE_SET
