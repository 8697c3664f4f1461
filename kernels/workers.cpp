#include "workers.h"

#include <algorithm>
#include <chrono>

#include "system.h"

namespace foretree {
namespace {

// Longer than the runtime's own work between two passes, so that workers stay awake through a request.
constexpr auto kSpinTime = std::chrono::milliseconds(2);
constexpr size_t kMostFetched = 384 << 10;  // well within a core's L2 cache
constexpr size_t kSuccessors = 8191;

void relax(unsigned spins) {
  if (spins % 1024 == 1023) std::this_thread::yield();  // in case the thread that we wait for needs this core
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

Workers::Workers(int threads)
    : threads_(threads), process_(process_id()), shares_(threads), successors_(kSuccessors), sleepers_(new Sleepers) {
  try {
    for (int self = 1; self < threads; ++self) sleepers_->threads.emplace_back([this, self] { serve(self); });
  } catch (...) {
    stop();
    throw;
  }
}

Workers::~Workers() { stop(); }

void Workers::stop() {
  if (process_id() != process_) return void(sleepers_.release());
  stopping_ = true;
  {
    const std::lock_guard lock(sleepers_->mutex);
    ++job_;
  }
  sleepers_->wake.notify_all();
  for (std::thread& thread : sleepers_->threads) thread.join();
}

Pool Workers::pool() {
  return {[](const void* self, void (*task)(void*, size_t), size_t count, void* data) {
            static_cast<Workers*>(const_cast<void*>(self))->run(task, count, data);
          },
          this, threads_};
}

// A collision only fetches the wrong memory.
Workers::Span& Workers::successor(uintptr_t weights) { return successors_[weights / 64 % kSuccessors]; }

void Workers::reading(const void* weights, size_t bytes) {
  const auto start = reinterpret_cast<uintptr_t>(weights);
  successor(current_) = {start, bytes};
  current_ = start;
  upcoming_ = successor(start);
}

// It waits for tasks, not for workers, so one that is asleep or descheduled holds nobody up.
void Workers::run(void (*task)(void*, size_t), size_t count, void* data) {
  task_ = task, data_ = data;
  fetch_start_.store(upcoming_.start, std::memory_order_relaxed);
  fetch_bytes_.store(upcoming_.bytes, std::memory_order_relaxed);
  unfinished_.store(count, std::memory_order_relaxed);
  for (int owner = 0; owner < threads_; ++owner) {
    const uint64_t front = count * owner / threads_, back = count * (owner + 1) / threads_;
    shares_[owner].range.store(front | back << 32, std::memory_order_release);
  }
  ++job_;
  if (asleep_ && process_id() == process_) {
    const std::lock_guard lock(sleepers_->mutex);
    sleepers_->wake.notify_all();
  }
  take_tasks(0);
  for (unsigned spins = 0; unfinished_.load(std::memory_order_acquire); ++spins) relax(spins);
  if (failed_ && failed_.exchange(false)) throw std::bad_alloc();
}

void Workers::take_tasks(int self) {
  size_t done = 0;
  for (int step = 0; step < threads_; ++step) {
    std::atomic<uint64_t>& share = shares_[(self + step) % threads_].range;
    for (uint64_t range = share.load(std::memory_order_relaxed); uint32_t(range) < range >> 32;) {
      const uint64_t rest = step ? range - (uint64_t{1} << 32) : range + 1;
      if (!share.compare_exchange_weak(range, rest, std::memory_order_acquire, std::memory_order_relaxed)) continue;
      try {
        task_(data_, step ? rest >> 32 : uint32_t(range));
      } catch (const std::bad_alloc&) {
        failed_ = true;
      }
      ++done, range = rest;
    }
  }
  if (done) unfinished_.fetch_sub(done, std::memory_order_release);
}

void Workers::serve(int self) {
  for (uint64_t job = job_; !stopping_; job = job_) {
    take_tasks(self);
    await_job(self, job);
  }
}

void Workers::await_job(int self, uint64_t last) {
  const auto idle = [&] { return job_.load(std::memory_order_relaxed) == last; };
  const size_t share = fetch_bytes_.load(std::memory_order_relaxed) / threads_;
  const uintptr_t start = fetch_start_.load(std::memory_order_relaxed) + share * self;
  for (size_t at = 0; at < std::min(share, kMostFetched) && idle(); at += 64) {
    __builtin_prefetch(reinterpret_cast<const void*>(start + at), 0, 2);
  }
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  for (unsigned spins = 0; idle(); ++spins) {
    relax(spins);
    if (spins % 256 || std::chrono::steady_clock::now() < deadline) continue;
    std::unique_lock lock(sleepers_->mutex);
    ++asleep_;
    sleepers_->wake.wait(lock, [&] { return job_ != last; });
    --asleep_;
  }
}

}  // namespace foretree
