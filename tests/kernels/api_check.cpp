// Compiles only if kernels/ort/api.h agrees with ONNX Runtime's own header.
#include <cstddef>
#include <type_traits>

#include "onnxruntime_c_api.h"
#include "ort/api.h"

namespace ours = foretree::ort;

// Real<T> is our type T with each of our names replaced by ONNX Runtime's.
template <class T>
struct Translate {
  using type = T;
};
template <class T>
using Real = typename Translate<T>::type;
template <class T>
struct Translate<T*> {
  using type = Real<T>*;
};
template <class T>
struct Translate<const T> {
  using type = const Real<T>;
};
template <class Result, class... Arguments>
struct Translate<Result(Arguments...)> {
  using type = Real<Result>(Real<Arguments>...);
};
#define TRANSLATE(our, real)    \
  template <>                   \
  struct Translate<ours::our> { \
    using type = real;          \
  }
TRANSLATE(Status, OrtStatus);
TRANSLATE(Domain, OrtCustomOpDomain);
TRANSLATE(SessionOptions, OrtSessionOptions);
TRANSLATE(KernelInfo, OrtKernelInfo);
TRANSLATE(Context, OrtKernelContext);
TRANSLATE(Value, OrtValue);
TRANSLATE(Api, OrtApi);
TRANSLATE(CustomOp, OrtCustomOp);
TRANSLATE(Type, ONNXTensorElementDataType);
TRANSLATE(Presence, OrtCustomOpInputOutputCharacteristic);
TRANSLATE(ErrorCode, OrtErrorCode);
TRANSLATE(Memory, OrtMemType);
TRANSLATE(Environment, OrtEnv);
TRANSLATE(Session, OrtSession);
TRANSLATE(RunOptions, OrtRunOptions);
TRANSLATE(MemoryInfo, OrtMemoryInfo);
TRANSLATE(Severity, OrtLoggingLevel);
TRANSLATE(Allocator, OrtAllocatorType);
TRANSLATE(Optimization, GraphOptimizationLevel);

// Conversion, not equality, because the real pointers may be noexcept.
#define CHECK_ENTRY(name)                                                                \
  static_assert(offsetof(OrtApi, name) == decltype(ours::name)::kIndex * sizeof(void*)); \
  static_assert(std::is_convertible_v<decltype(OrtApi::name), Real<decltype(ours::name)::Function>>)
CHECK_ENTRY(CreateStatus);
CHECK_ENTRY(GetErrorMessage);
CHECK_ENTRY(CreateCustomOpDomain);
CHECK_ENTRY(CustomOpDomain_Add);
CHECK_ENTRY(AddCustomOpDomain);
CHECK_ENTRY(GetTensorMutableData);
CHECK_ENTRY(KernelInfoGetAttribute_float);
CHECK_ENTRY(KernelInfoGetAttribute_int64);
CHECK_ENTRY(KernelContext_GetInputCount);
CHECK_ENTRY(KernelContext_GetInput);
CHECK_ENTRY(KernelContext_GetOutput);
CHECK_ENTRY(ReleaseStatus);
CHECK_ENTRY(KernelContext_ParallelFor);
CHECK_ENTRY(GetTensorElementTypeAndShapeDataReference);
CHECK_ENTRY(CreateEnv);
CHECK_ENTRY(DisableTelemetryEvents);
CHECK_ENTRY(CreateSession);
CHECK_ENTRY(Run);
CHECK_ENTRY(CreateSessionOptions);
CHECK_ENTRY(SetSessionGraphOptimizationLevel);
CHECK_ENTRY(DisableMemPattern);
CHECK_ENTRY(SetIntraOpNumThreads);
CHECK_ENTRY(CreateTensorWithDataAsOrtValue);
CHECK_ENTRY(CreateCpuMemoryInfo);
CHECK_ENTRY(ReleaseEnv);
CHECK_ENTRY(ReleaseMemoryInfo);
CHECK_ENTRY(ReleaseSession);
CHECK_ENTRY(ReleaseValue);
CHECK_ENTRY(ReleaseSessionOptions);
CHECK_ENTRY(AddInitializer);

#define CHECK_MEMBER(type, name)                                          \
  static_assert(offsetof(Ort##type, name) == offsetof(ours::type, name)); \
  static_assert(std::is_convertible_v<decltype(Ort##type::name), Real<decltype(ours::type::name)>>)
CHECK_MEMBER(ApiBase, GetApi);
CHECK_MEMBER(CustomOp, version);
CHECK_MEMBER(CustomOp, GetName);
CHECK_MEMBER(CustomOp, GetExecutionProviderType);
CHECK_MEMBER(CustomOp, GetInputType);
CHECK_MEMBER(CustomOp, GetInputTypeCount);
CHECK_MEMBER(CustomOp, GetOutputType);
CHECK_MEMBER(CustomOp, GetOutputTypeCount);
CHECK_MEMBER(CustomOp, KernelDestroy);
CHECK_MEMBER(CustomOp, GetInputCharacteristic);
CHECK_MEMBER(CustomOp, GetOutputCharacteristic);
CHECK_MEMBER(CustomOp, GetInputMemoryType);
CHECK_MEMBER(CustomOp, CreateKernelV2);
CHECK_MEMBER(CustomOp, KernelComputeV2);
static_assert(sizeof(OrtCustomOp) == sizeof(ours::CustomOp));
static_assert(ORT_API_VERSION == ours::kVersion);

#define CHECK_VALUE(our, real) static_assert(int(ours::our) == int(real) && sizeof(ours::our) == sizeof(real))
CHECK_VALUE(kAny, ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED);
CHECK_VALUE(kFloat, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT);
CHECK_VALUE(kUint8, ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8);
CHECK_VALUE(kInt8, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8);
CHECK_VALUE(kInt32, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32);
CHECK_VALUE(kInt64, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64);
CHECK_VALUE(kBool, ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL);
CHECK_VALUE(kHalf, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16);
CHECK_VALUE(kRequired, INPUT_OUTPUT_REQUIRED);
CHECK_VALUE(kOptional, INPUT_OUTPUT_OPTIONAL);
CHECK_VALUE(kInvalidArgument, ORT_INVALID_ARGUMENT);
CHECK_VALUE(kDefaultMemory, OrtMemTypeDefault);
CHECK_VALUE(kFatal, ORT_LOGGING_LEVEL_FATAL);
CHECK_VALUE(kDevice, OrtDeviceAllocator);
CHECK_VALUE(kNoOptimization, ORT_DISABLE_ALL);
