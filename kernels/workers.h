// The threads that run a model's kernels. One set serves all its graphs, so that a draft and a target taking turns
// neither compete for cores nor wait for threads to wake. Between two operators, a worker fetches the next weights.
#pragma once
#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "kernels.h"

namespace foretree {

// One caller at a time, which counts as one of the threads.
class Workers {
 public:
  explicit Workers(int threads);
  ~Workers();

  Pool pool();

  // Says which weights are about to be read. Whatever followed them last time is fetched afterwards.
  void reading(const void* weights, size_t bytes);

 private:
  struct Span {
    uintptr_t start = 0;
    size_t bytes = 0;
  };
  // Tasks from the low half up to the high half. The owner takes from the front, and others from the back.
  struct alignas(64) Share {
    std::atomic<uint64_t> range{0};
  };
  // Apart, so that a forked child, in which the threads do not exist, can abandon it.
  struct Sleepers {
    std::mutex mutex;
    std::condition_variable wake;
    std::vector<std::thread> threads;
  };

  void run(void (*task)(void*, size_t), size_t count, void* data);
  void take_tasks(int self);
  void serve(int self);
  void await_job(int self, uint64_t last);
  void stop();
  Span& successor(uintptr_t weights);

  const int threads_;
  const int process_;
  std::vector<Share> shares_;
  std::vector<Span> successors_;
  uintptr_t current_ = 0;
  Span upcoming_;
  std::unique_ptr<Sleepers> sleepers_;
  std::atomic<int> asleep_{0};
  std::atomic<bool> stopping_{false}, failed_{false};

  alignas(64) std::atomic<uint64_t> job_{0};
  void (*task_)(void*, size_t) = nullptr;
  void* data_ = nullptr;
  std::atomic<uintptr_t> fetch_start_{0};
  std::atomic<size_t> fetch_bytes_{0};
  alignas(64) std::atomic<size_t> unfinished_{0};
};

}  // namespace foretree
