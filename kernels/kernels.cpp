// What must be compiled for the oldest CPU: the choice of instruction set, and scratch memory.
#include "kernels.h"

#include <cstdlib>
#include <cstring>
#include <vector>

#include "system.h"

namespace foretree {

// Each may only be called on a CPU that has its instructions.
#define FORETREE_DECLARE(set) \
  namespace set {             \
  const Kernels& kernels();   \
  }
FORETREE_DECLARE(amx)
FORETREE_DECLARE(avx512)
FORETREE_DECLARE(avx512bw)
FORETREE_DECLARE(avxvnni)
FORETREE_DECLARE(avx2)
FORETREE_DECLARE(i8mm)
FORETREE_DECLARE(neon)
FORETREE_DECLARE(armv8)
FORETREE_DECLARE(scalar)

static std::vector<const Kernels*> detect() {
  std::vector<const Kernels*> found;
  [[maybe_unused]] CpuFeatures cpu = cpu_features();
#ifdef FORETREE_EMULATE_VNNI
  cpu.amx = cpu.avx512_vnni = cpu.avx512, cpu.avx_vnni = cpu.avx2;
#endif
#if defined(__x86_64__)
  if (cpu.amx) found.push_back(&amx::kernels());
  if (cpu.avx512_vnni) found.push_back(&avx512::kernels());
  if (cpu.avx512) found.push_back(&avx512bw::kernels());
  if (cpu.avx_vnni) found.push_back(&avxvnni::kernels());
  if (cpu.avx2) found.push_back(&avx2::kernels());
#elif defined(__aarch64__)
  if (cpu.i8mm) found.push_back(&i8mm::kernels());
  if (cpu.dot_product) found.push_back(&neon::kernels());
#ifdef __APPLE__
  // Apple's cores multiply no faster with i8mm, which also has to reorder the weights.
  if (cpu.i8mm) std::swap(found[0], found[1]);
#endif
  found.push_back(&armv8::kernels());
#endif
  found.push_back(&scalar::kernels());
  return found;
}

const Kernels* supported_kernels(int index) {
  static const std::vector<const Kernels*> found = detect();
  return index >= 0 && size_t(index) < found.size() ? found[index] : nullptr;
}

const Kernels* chosen_kernels() {
  const char* forced = std::getenv("FORETREE_ISA");
  for (int index = 0; const Kernels* kernels = supported_kernels(index); ++index) {
    if (!forced || !*forced || !std::strcmp(forced, kernels->name)) return kernels;
  }
  return nullptr;
}

void* scratch(Scratch use, size_t bytes) {
  struct alignas(64) Line {
    char bytes[64];
  };
  thread_local std::vector<Line> memory[3];
  std::vector<Line>& lines = memory[int(use)];
  if (lines.size() * sizeof(Line) < bytes) lines = std::vector<Line>(bytes / sizeof(Line) * 3 / 2 + 1);
  return lines.data();
}

}  // namespace foretree
