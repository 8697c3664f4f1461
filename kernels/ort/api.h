// The few parts of ONNX Runtime's C interface that the operators and native/ use, since its wheels ship no header.
// tests/kernels/api_check.cpp compares them with the real header.
#pragma once
#include <cstddef>
#include <cstdint>

namespace foretree::ort {

constexpr uint32_t kVersion = 24;

struct Status;
struct Domain;
struct SessionOptions;
struct KernelInfo;
struct Context;
struct Value;
struct Environment;
struct Session;
struct RunOptions;
struct MemoryInfo;
struct Api;  // a table of function pointers, to which each version only appends

enum Type : int { kAny = 0, kFloat = 1, kUint8 = 2, kInt8 = 3, kInt32 = 6, kInt64 = 7, kBool = 9, kHalf = 10 };
enum Presence : int { kRequired = 0, kOptional = 1 };
enum ErrorCode : int { kInvalidArgument = 2 };
enum Memory : int { kDefaultMemory = 0 };
enum Severity : int { kFatal = 4 };
enum Allocator : int { kDevice = 0 };
enum Optimization : int { kNoOptimization = 0 };

struct ApiBase {
  const Api* (*GetApi)(uint32_t version);
  const char* (*GetVersionString)();
};

struct CustomOp {
  uint32_t version;
  void* CreateKernel;
  const char* (*GetName)(const CustomOp*);
  const char* (*GetExecutionProviderType)(const CustomOp*);
  Type (*GetInputType)(const CustomOp*, size_t);
  size_t (*GetInputTypeCount)(const CustomOp*);
  Type (*GetOutputType)(const CustomOp*, size_t);
  size_t (*GetOutputTypeCount)(const CustomOp*);
  void* KernelCompute;
  void (*KernelDestroy)(void* kernel);
  Presence (*GetInputCharacteristic)(const CustomOp*, size_t);
  Presence (*GetOutputCharacteristic)(const CustomOp*, size_t);
  Memory (*GetInputMemoryType)(const CustomOp*, size_t);
  void* variadic[4];
  Status* (*CreateKernelV2)(const CustomOp*, const Api*, const KernelInfo*, void** kernel);
  Status* (*KernelComputeV2)(void* kernel, Context*);
  void* optional[7];
};

template <size_t Index, class Signature>
struct Entry {
  static constexpr size_t kIndex = Index;
  using Function = Signature*;
  template <class... Arguments>
  auto operator()(const Api* api, Arguments... arguments) const {
    return reinterpret_cast<const Function*>(api)[Index](arguments...);
  }
};

constexpr Entry<0, Status*(ErrorCode, const char*)> CreateStatus;
constexpr Entry<2, const char*(const Status*)> GetErrorMessage;
constexpr Entry<26, Status*(const char*, Domain**)> CreateCustomOpDomain;
constexpr Entry<27, Status*(Domain*, const CustomOp*)> CustomOpDomain_Add;
constexpr Entry<28, Status*(SessionOptions*, Domain*)> AddCustomOpDomain;
constexpr Entry<51, Status*(Value*, void**)> GetTensorMutableData;
constexpr Entry<85, Status*(const KernelInfo*, const char*, float*)> KernelInfoGetAttribute_float;
constexpr Entry<86, Status*(const KernelInfo*, const char*, int64_t*)> KernelInfoGetAttribute_int64;
constexpr Entry<88, Status*(const Context*, size_t*)> KernelContext_GetInputCount;
constexpr Entry<90, Status*(const Context*, size_t, const Value**)> KernelContext_GetInput;
constexpr Entry<91, Status*(Context*, size_t, const int64_t*, size_t, Value**)> KernelContext_GetOutput;
constexpr Entry<93, void(Status*)> ReleaseStatus;
constexpr Entry<274, Status*(const Context*, void (*)(void*, size_t), size_t, size_t, void*)> KernelContext_ParallelFor;
constexpr Entry<414, Status*(const Value*, Type*, const int64_t**, size_t*)> GetTensorElementTypeAndShapeDataReference;

// For native/, which opens and runs sessions itself.
constexpr Entry<3, Status*(Severity, const char*, Environment**)> CreateEnv;
constexpr Entry<6, Status*(const Environment*)> DisableTelemetryEvents;
constexpr Entry<7, Status*(const Environment*, const char*, const SessionOptions*, Session**)> CreateSession;
constexpr Entry<9, Status*(Session*, const RunOptions*, const char* const*, const Value* const*, size_t,
                           const char* const*, size_t, Value**)>
    Run;
constexpr Entry<10, Status*(SessionOptions**)> CreateSessionOptions;
constexpr Entry<17, Status*(SessionOptions*)> DisableMemPattern;
constexpr Entry<23, Status*(SessionOptions*, Optimization)> SetSessionGraphOptimizationLevel;
constexpr Entry<24, Status*(SessionOptions*, int)> SetIntraOpNumThreads;
constexpr Entry<49, Status*(const MemoryInfo*, void*, size_t, const int64_t*, size_t, Type, Value**)>
    CreateTensorWithDataAsOrtValue;
constexpr Entry<69, Status*(Allocator, Memory, MemoryInfo**)> CreateCpuMemoryInfo;
constexpr Entry<92, void(Environment*)> ReleaseEnv;
constexpr Entry<94, void(MemoryInfo*)> ReleaseMemoryInfo;
constexpr Entry<95, void(Session*)> ReleaseSession;
constexpr Entry<96, void(Value*)> ReleaseValue;
constexpr Entry<100, void(SessionOptions*)> ReleaseSessionOptions;
constexpr Entry<150, Status*(SessionOptions*, const char*, const Value*)> AddInitializer;

}  // namespace foretree::ort
