// All that the kernels ask of the operating system and the CPU.
#pragma once

#ifdef _WIN32
#define FORETREE_EXPORT extern "C" __declspec(dllexport)
#else
#define FORETREE_EXPORT extern "C" __attribute__((visibility("default")))
#endif

namespace foretree {

// What both the CPU and the system support.
struct CpuFeatures {
  bool avx2, avx_vnni, avx512, avx512_vnni, amx;
  bool dot_product, i8mm;
};
CpuFeatures cpu_features();

// It changes in a forked child.
int process_id();

}  // namespace foretree
