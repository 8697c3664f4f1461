#include "system.h"

#include <cstddef>

#if defined(_WIN32)
#include <windows.h>
#else
#include <unistd.h>
#endif

#if defined(__x86_64__)
#include <cpuid.h>
#ifdef __linux__
#include <sys/syscall.h>
#endif
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__linux__)
#include <sys/auxv.h>
#endif

namespace foretree {

#if defined(__x86_64__)
// Not __builtin_cpu_supports: clang-cl does not link its library, and older compilers lack AVX-VNNI's name.
CpuFeatures cpu_features() {
  const auto has = [](unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; };
  unsigned a = 0, b = 0, c = 0, d = 0, saved = 0;
  CpuFeatures found = {};
  if (!__get_cpuid(1, &a, &b, &c, &d) || !has(c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) return found;
  asm volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));  // the registers that the system saves
  if (!has(saved, 0x06) || !__get_cpuid_count(7, 0, &a, &b, &c, &d) || !has(b, bit_AVX2)) return found;
  found.avx2 = true;
  found.avx512 = has(saved, 0xe0) && has(b, bit_AVX512F | bit_AVX512BW | bit_AVX512VL | bit_AVX512DQ);
  found.avx512_vnni = found.avx512 && has(c, bit_AVX512VNNI);
#ifdef __linux__
  // A process must ask for the tiles: ARCH_REQ_XCOMP_PERM, with XFEATURE_XTILEDATA.
  found.amx = found.avx512_vnni && has(saved, 3u << 17) && has(d, 3u << 24) && !syscall(SYS_arch_prctl, 0x1023, 18);
#endif
  found.avx_vnni = a >= 1 && __get_cpuid_count(7, 1, &a, &b, &c, &d) && has(a, 1u << 4);
  return found;
}
#else
CpuFeatures cpu_features() {
  CpuFeatures found = {};
#if defined(__APPLE__)
  const auto has = [](const char* name) {
    int value = 0;
    size_t size = sizeof value;
    return sysctlbyname(name, &value, &size, nullptr, 0) == 0 && value;
  };
  found.dot_product = true;  // since the M1
  found.i8mm = has("hw.optional.arm.FEAT_I8MM");
#elif defined(__aarch64__) && defined(__linux__)
  found.dot_product = getauxval(AT_HWCAP) & 1 << 20;
  found.i8mm = found.dot_product && getauxval(AT_HWCAP2) & 1 << 13;
#elif defined(__aarch64__) && defined(_WIN32)
  found.dot_product = IsProcessorFeaturePresent(43);  // PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE
#endif
  return found;
}
#endif

int process_id() {
#ifdef _WIN32
  return int(GetCurrentProcessId());
#else
  return getpid();
#endif
}

}  // namespace foretree
