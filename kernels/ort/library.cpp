// The shared library's entry points: registers the operators with an ONNX Runtime session.
#include <cstdlib>
#include <iterator>

#include "ort/operators.h"

#define FORETREE_EXPORT extern "C" __attribute__((visibility("default")))

namespace foretree::ort {
namespace {

thread_local std::shared_ptr<Workers> workers_for_new_sessions;

const Kernels& chosen_kernels() {
  const char* forced = std::getenv("FORETREE_ISA");
  for (int index = 0; const Kernels* kernels = supported_kernels(index); ++index) {
    if (!forced || !*forced || !std::strcmp(forced, kernels->name)) return *kernels;
  }
  throw std::invalid_argument("FORETREE_ISA names an instruction set that this CPU lacks");
}

template <class Work>
Status* guarded(const Api* api, Work work) {
  try {
    work();
    return nullptr;
  } catch (const std::exception& error) {
    return CreateStatus(api, kInvalidArgument, error.what());
  }
}

template <class Operator>
CustomOp describe() {
  struct Instance {
    const Api* api;
    const Kernels& kernels;
    std::shared_ptr<Workers> workers;
    Operator op;
  };
  CustomOp table = {};
  table.version = kVersion;
  table.GetName = [](const CustomOp*) { return Operator::kName; };
  table.GetExecutionProviderType = [](const CustomOp*) { return "CPUExecutionProvider"; };
  table.GetInputType = [](const CustomOp*, size_t index) { return Operator::kInputs[index].type; };
  table.GetInputTypeCount = [](const CustomOp*) { return std::size(Operator::kInputs); };
  table.GetOutputType = [](const CustomOp*, size_t index) { return Operator::kOutputs[index]; };
  table.GetOutputTypeCount = [](const CustomOp*) { return std::size(Operator::kOutputs); };
  table.GetInputCharacteristic = [](const CustomOp*, size_t index) { return Operator::kInputs[index].presence; };
  table.GetOutputCharacteristic = [](const CustomOp*, size_t) { return kRequired; };
  table.GetInputMemoryType = [](const CustomOp*, size_t) { return kDefaultMemory; };
  table.KernelDestroy = [](void* kernel) { delete static_cast<Instance*>(kernel); };
  table.CreateKernelV2 = [](const CustomOp*, const Api* api, const KernelInfo* info, void** kernel) {
    return guarded(api, [&] {
      *kernel = new Instance{api, chosen_kernels(), workers_for_new_sessions, Operator(Attributes(api, info))};
    });
  };
  table.KernelComputeV2 = [](void* kernel, Context* context) {
    const Instance& instance = *static_cast<const Instance*>(kernel);
    return guarded(instance.api, [&] {
      Call call(instance.api, context, instance.workers.get());
      instance.op.run(call, instance.kernels);
    });
  };
  return table;
}

// Sessions only borrow the domain, so it lives as long as the process.
Domain* make_domain(const Api* api) {
  static const CustomOp operators[] = {
      describe<LinearOperator>(), describe<AddNormOperator>(), describe<EmbedOperator>(), describe<AttentionOperator>(),
      describe<CommitOperator>(), describe<ChooseOperator>(),  describe<RankOperator>()};
  Domain* domain = nullptr;
  check(api, CreateCustomOpDomain(api, "foretree.cpu", &domain));
  for (const CustomOp& op : operators) check(api, CustomOpDomain_Add(api, domain, &op));
  return domain;
}

}  // namespace

FORETREE_EXPORT Status* RegisterCustomOps(SessionOptions* options, const ApiBase* base) {
  const Api* api = base->GetApi(kVersion);
  if (!api) return CreateStatus(base->GetApi(1), kInvalidArgument, "Foretree needs ONNX Runtime 1.24 or later");
  return guarded(api, [&] {
    static Domain* const domain = make_domain(api);
    check(api, AddCustomOpDomain(api, options, domain));
  });
}

// Sessions that this thread opens from now on share this many threads, and so must take turns; 0 ends that.
FORETREE_EXPORT bool foretree_share_workers(int threads) {
  try {
    workers_for_new_sessions = threads > 0 ? std::make_shared<Workers>(threads) : nullptr;
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

FORETREE_EXPORT void foretree_fill_noise(float* output, int vocabulary, uint64_t seed, uint64_t position) {
  supported_kernels(0)->noise({seed, position, vocabulary, output});
}

// The name of the index-th instruction set that this CPU can run, fastest first; null past the last.
FORETREE_EXPORT const char* foretree_instruction_set(int index) {
  const Kernels* kernels = supported_kernels(index);
  return kernels ? kernels->name : nullptr;
}

}  // namespace foretree::ort
