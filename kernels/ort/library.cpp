// The shared library's entry points: registers the operators with an ONNX Runtime session.
#include "ort/library.h"

#include <iterator>

#include "ort/attention.h"
#include "ort/encoder.h"
#include "ort/operators.h"
#include "ort/recurrent.h"
#include "ort/routing.h"

namespace foretree::ort {
namespace {

thread_local std::shared_ptr<Workers> workers_for_new_sessions;

const Kernels& required_kernels() {
  if (const Kernels* kernels = chosen_kernels()) return *kernels;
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
      *kernel = new Instance{api, required_kernels(), workers_for_new_sessions, Operator(Attributes(api, info))};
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
  static const CustomOp operators[] = {describe<LinearOperator>(),      describe<AddNormOperator>(),
                                       describe<EmbedOperator>(),       describe<AttentionOperator>(),
                                       describe<StoreKeysOperator>(),   describe<SharedAttentionOperator>(),
                                       describe<CommitOperator>(),      describe<ChooseOperator>(),
                                       describe<RankOperator>(),        describe<GateOperator>(),
                                       describe<ExpertsOperator>(),     describe<ConvolveOperator>(),
                                       describe<RecurOperator>(),       describe<ReplayTailOperator>(),
                                       describe<ReplayStateOperator>(), describe<FullAttentionOperator>(),
                                       describe<StoreCrossOperator>(),  describe<CrossAttentionOperator>(),
                                       describe<RouteOperator>(),       describe<RouteAttentionOperator>(),
                                       describe<MergeOperator>(),       describe<PartialAttentionOperator>()};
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

FORETREE_EXPORT void* foretree_start_workers(int threads) {
  try {
    return new std::shared_ptr<Workers>(std::make_shared<Workers>(threads));
  } catch (const std::exception&) {
    return nullptr;
  }
}

FORETREE_EXPORT void foretree_release_workers(void* handle) { delete static_cast<std::shared_ptr<Workers>*>(handle); }

FORETREE_EXPORT void foretree_share_workers(void* handle) {
  workers_for_new_sessions = handle ? *static_cast<std::shared_ptr<Workers>*>(handle) : nullptr;
}

}  // namespace foretree::ort
