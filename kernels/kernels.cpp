// What must be compiled for the oldest CPU: the choice of instruction set, and scratch memory.
#include "kernels.h"

#include <vector>

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace foretree {

extern const Kernels avx512_kernels, avx2_kernels, neon_kernels, scalar_kernels;

static std::vector<const Kernels*> detect() {
  std::vector<const Kernels*> found;
#if defined(__x86_64__)
  // Every CPU with AVX2 and FMA also has F16C, which older compilers cannot ask about.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (avx2 && __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq")) {
    found.push_back(&avx512_kernels);
  }
  if (avx2) found.push_back(&avx2_kernels);
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found.push_back(&neon_kernels);
#elif defined(__aarch64__) && defined(__APPLE__)
  found.push_back(&neon_kernels);
#endif
  found.push_back(&scalar_kernels);
  return found;
}

const Kernels* supported_kernels(int index) {
  static const std::vector<const Kernels*> found = detect();
  return index >= 0 && size_t(index) < found.size() ? found[index] : nullptr;
}

void* scratch(Scratch use, size_t bytes) {
  struct alignas(64) Line {
    char bytes[64];
  };
  thread_local std::vector<Line> memory[2];
  std::vector<Line>& lines = memory[int(use)];
  if (lines.size() * sizeof(Line) < bytes) lines = std::vector<Line>(bytes / sizeof(Line) * 3 / 2 + 1);
  return lines.data();
}

}  // namespace foretree
