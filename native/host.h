// What the runtime asks of a POSIX system: memory, files and cores. The branches for macOS have never run.
#pragma once
#include <fcntl.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#ifdef __APPLE__
#include <sys/sysctl.h>
#endif

#include <filesystem>
#include <fstream>
#include <future>
#include <set>
#include <thread>

#include "support.h"

namespace foretree::native {

[[noreturn]] inline void fail_on_file(const std::string& action) {
  throw Error(FORETREE_BAD_FILE, "cannot " + action + ": " + std::generic_category().message(errno));
}

class File {
 public:
  explicit File(const std::string& path) : path_(path) {
    struct stat status;
    if (stat(path.c_str(), &status)) fail_on_file("read " + path);
    if (!S_ISREG(status.st_mode)) throw Error(FORETREE_BAD_FILE, path + " is not a file");  // a pipe would block
    if ((descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC)) < 0) fail_on_file("read " + path);
    size = status.st_size;
  }
  File(const File&) = delete;
  ~File() { close(descriptor); }

  void read(size_t offset, Span<char> into) const {
    for (size_t done = 0; done < into.size;) {
      const ssize_t count =
          pread(descriptor, into.data + done, std::min<size_t>(into.size - done, 1 << 30), offset + done);
      if (count < 0 && errno != EINTR) fail_on_file("read " + path_);
      require_sound(count, "a file was cut short while it was read");
      done += std::max<ssize_t>(count, 0);
    }
  }

  int descriptor;
  size_t size;

 private:
  std::string path_;
};

class Memory {
 public:
  // Zeroed, and free until it is touched. Huge pages are for what is all used: they would round up every layer's cache.
  explicit Memory(size_t size, bool is_huge = false) {
    const size_t alignment = is_huge ? 2 << 20 : 1;
    map(size + alignment, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1);
    bytes = mapping_.part(-uintptr_t(mapping_.data) % alignment, size);
#ifdef MADV_HUGEPAGE
    madvise(mapping_.data, mapping_.size, is_huge ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
#endif
  }
  explicit Memory(const File& file) {
    map(file.size, PROT_READ, MAP_PRIVATE, file.descriptor);
    bytes = mapping_;
  }
  Memory(const File& file, int threads) : Memory(file.size, true) {
    std::vector<std::future<void>> readers;
    const size_t share = file.size / std::min(threads, 4) + 1;
    for (size_t start = 0; start < file.size; start += share) {
      const Span<char> part = bytes.part(start, std::min(share, file.size - start));
      readers.push_back(std::async(std::launch::async, [&file, start, part] { file.read(start, part); }));
    }
    for (auto& reader : readers) reader.get();
  }
  Memory(const Memory&) = delete;
  ~Memory() { munmap(mapping_.data, mapping_.size); }

  Span<char> bytes;

 private:
  void map(size_t size, int protection, int flags, int descriptor) {
    void* start = mmap(nullptr, size, protection, flags, descriptor, 0);
    if (start == MAP_FAILED) throw Error(FORETREE_NO_MEMORY, "cannot reserve " + std::to_string(size) + " bytes");
    mapping_ = {static_cast<char*>(start), size};
  }

  Span<char> mapping_;
};

// The physical cores that this process may use: more threads than that only wait for each other.
inline int default_threads() {
  int count = 0;
#ifdef __APPLE__
  size_t size = sizeof count;
  sysctlbyname("hw.perflevel0.physicalcpu", &count, &size, nullptr, 0);
#else
  cpu_set_t allowed;
  std::set<int> cores;
  for (int cpu = 0, known = !sched_getaffinity(0, sizeof allowed, &allowed); known && cpu < CPU_SETSIZE; ++cpu) {
    if (!CPU_ISSET(cpu, &allowed)) continue;
    int first = cpu;
    std::ifstream("/sys/devices/system/cpu/cpu" + std::to_string(cpu) + "/topology/thread_siblings_list") >> first;
    cores.insert(first);
  }
  double quota = 0, period = 0;  // of a container, under cgroup v1 or v2
  std::ifstream("/sys/fs/cgroup/cpu/cpu.cfs_quota_us") >> quota;
  std::ifstream("/sys/fs/cgroup/cpu/cpu.cfs_period_us") >> period;
  std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period;
  count = quota > 0 && period > 0 ? std::min<double>(cores.size(), std::ceil(quota / period)) : cores.size();
#endif
  return count ? count : std::max(1u, std::thread::hardware_concurrency());
}

}  // namespace foretree::native
