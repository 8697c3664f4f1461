// Runs a bundle's graphs with ONNX Runtime and our kernels, on buffers that are allocated once.
#pragma once
#include <map>
#include <memory>

#include "bundle.h"
#include "ort/library.h"

extern "C" const foretree::ort::ApiBase* OrtGetApiBase();

namespace foretree::native {

template <class T>
using Owned = std::shared_ptr<T>;
using Sizes = std::map<std::string, int64_t>;  // of the named axes

// A type and a shape, from the manifest.
struct Layout {
  Layout(const Json& tensor, const Sizes& sizes) {
    static const std::map<std::string, std::pair<ort::Type, int>> types = {
        {"bool", {ort::kBool, 1}},    {"uint8", {ort::kUint8, 1}}, {"int8", {ort::kInt8, 1}},
        {"int32", {ort::kInt32, 4}},  {"int64", {ort::kInt64, 8}}, {"float16", {ort::kHalf, 2}},
        {"float32", {ort::kFloat, 4}}};
    const auto known = types.find(tensor.at("dtype"));
    require_sound(known != types.end(), "a tensor has an unknown type");
    std::tie(type, item_bytes) = known->second;
    bytes = item_bytes;
    for (const Json& axis : tensor.at("shape")) {
      const bool is_named = axis.is_string() && sizes.count(axis);
      shape.push_back(is_named ? sizes.at(axis) : whole(axis, 1, INT32_MAX));
      require_sound(bytes <= (uint64_t(1) << 44) / shape.back(), "a tensor is too large");
      bytes *= shape.back();
    }
  }

  ort::Type type;
  std::vector<int64_t> shape;
  size_t item_bytes, bytes;
};

// A smaller bucket uses its leading rows.
struct Buffer : Layout {
  explicit Buffer(const Layout& layout) : Layout(layout), memory(layout.bytes) {}

  template <class T>
  Span<T> as() const {
    const auto wanted = std::is_same_v<T, float> ? ort::kFloat : std::is_same_v<T, bool> ? ort::kBool : ort::kInt32;
    require_sound(type == wanted, "a port has the wrong type");
    return {reinterpret_cast<T*>(memory.bytes.data), bytes / sizeof(T)};
  }
  template <class T>
  Span<T> row(size_t index) const {
    return as<T>().row(index, span(shape)[1]);
  }

  Memory memory;
};
using Buffers = std::map<std::string, Owned<Buffer>, std::less<>>;

class Engine {
 public:
  Engine(const Bundle& bundle, int threads, bool maps_weights)
      : bundle(bundle),
        threads(threads),
        maps_weights_(maps_weights),
        workers_(ort::foretree_start_workers(threads), ort::foretree_release_workers) {
    if (!api) throw Error(FORETREE_UNSUPPORTED, "Foretree needs ONNX Runtime 1.24 or later");
    if (!chosen_kernels())
      throw Error(FORETREE_UNSUPPORTED, "FORETREE_ISA names an instruction set that this CPU lacks");
    if (!workers_) throw Error(FORETREE_NO_MEMORY, "cannot start " + std::to_string(threads) + " threads");
    environment_ = create<ort::Environment>(ort::CreateEnv, ort::ReleaseEnv, ort::kFatal, "foretree");
    check(ort::DisableTelemetryEvents(api, environment_.get()));
    place_ =
        create<ort::MemoryInfo>(ort::CreateCpuMemoryInfo, ort::ReleaseMemoryInfo, ort::kDevice, ort::kDefaultMemory);
  }

  Owned<ort::Session> open(const Json& graph) {
    const std::string path = bundle.path_of(graph.at("file"));
    const auto options = create<ort::SessionOptions>(ort::CreateSessionOptions, ort::ReleaseSessionOptions);
    check(ort::SetIntraOpNumThreads(api, options.get(), 1));  // our workers run the kernels
    check(ort::SetSessionGraphOptimizationLevel(api, options.get(), ort::kNoOptimization));
    check(ort::DisableMemPattern(api, options.get()));  // it would keep a block for each bucket
    check(ort::RegisterCustomOps(options.get(), OrtGetApiBase()));
    if (const Json& weights = field(graph, "weights"); !weights.is_null()) {
      bundle.check_offsets(graph);
      const Span<char> file = load(weights.at("file"));
      for (const auto& [name, tensor] : weights.at("tensors").items()) {
        const Layout layout(tensor, {});
        weights_.push_back(value_of(layout, file.part(tensor.at("offset"), layout.bytes)));
        check(ort::AddInitializer(api, options.get(), name.c_str(), weights_.back().get()));
      }
    }
    ort::foretree_share_workers(workers_.get());
    const Owned<void> sharing(nullptr, ort::foretree_share_workers);
    return create<ort::Session>(ort::CreateSession, ort::ReleaseSession, environment_.get(), path.c_str(),
                                options.get());
  }

  Owned<ort::Value> value_of(const Layout& layout, Span<char> memory) {
    return create<ort::Value>(ort::CreateTensorWithDataAsOrtValue, ort::ReleaseValue, place_.get(),
                              memory.part(0, layout.bytes).data, layout.bytes, layout.shape.data(), layout.shape.size(),
                              layout.type);
  }

  // With sound graphs and inputs, only memory can run out.
  void check(ort::Status* status) const {
    if (!status) return;
    const std::string message = ort::GetErrorMessage(api, status);
    ort::ReleaseStatus(api, status);
    if (message.find("alloc") != message.npos) throw Error(FORETREE_NO_MEMORY, message);
    throw Damage(message);
  }

  const Bundle& bundle;
  const int threads;
  const ort::Api* const api = OrtGetApiBase()->GetApi(ort::kVersion);
  size_t weight_bytes = 0, cache_bytes = 0;

 private:
  template <class T, class Create, class Release, class... Arguments>
  Owned<T> create(Create make, Release release, Arguments... arguments) {
    T* made = nullptr;
    check(make(api, arguments..., &made));
    return {made, [api = api, release](T* own) { release(api, own); }};
  }

  // Several graphs may use one file.
  Span<char> load(const std::string& name) {
    Owned<Memory>& memory = files_[name];
    if (!memory) {
      const File file(bundle.path_of(name));
      memory = maps_weights_ && file.size ? std::make_shared<Memory>(file) : std::make_shared<Memory>(file, threads);
      weight_bytes += file.size;
    }
    return memory->bytes;
  }

  bool maps_weights_;
  std::unique_ptr<void, void (*)(void*)> workers_;
  Owned<ort::Environment> environment_;
  Owned<ort::MemoryInfo> place_;
  std::map<std::string, Owned<Memory>> files_;
  std::vector<Owned<ort::Value>> weights_;  // sessions only borrow them
};

// A graph, bound at each bucket of up to `most_rows`. It shares the `given` buffers, and makes its others.
class Graph {
 public:
  static constexpr int kNoiseRows = 16;

  Graph(Engine& engine, const std::string& name, int most_rows, int blocks, const Buffers& given)
      : engine_(engine), session_(engine.open(engine.bundle.graphs().at(name))) {
    const Json& graph = engine.bundle.graphs()[name];
    for (auto bucket = engine.bundle.buckets.rbegin(); bucket != engine.bundle.buckets.rend(); ++bucket) {
      const int rows = std::min(*bucket, most_rows);
      const Sizes sizes = {{"rows", rows},
                           {"picked", std::min(rows, kMaxPicks)},
                           {"sequences", 1},
                           {"blocks", blocks},
                           {"noise_rows", kNoiseRows}};
      if (!bindings_.count(rows)) {
        bindings_[rows] = {bind(graph.at("inputs"), sizes, given), bind(graph.at("outputs"), sizes, given)};
      }
    }
    if (has("wanted")) (*this)["wanted"].as<bool>().fill(true);
  }

  bool has(std::string_view port) const { return buffers.count(port); }
  const Buffer& operator[](std::string_view port) const {
    if (!has(port)) throw Damage("a graph lacks the port " + std::string(port));
    return *buffers.find(port)->second;
  }
  // A graph lacks the inputs that it would not read.
  void put(std::string_view port, size_t at, int32_t value) const {
    if (has(port)) (*this)[port].as<int32_t>()[at] = value;
  }

  void run(int rows = 1) const {
    const auto fitting = bindings_.lower_bound(rows);
    require_sound(fitting != bindings_.end(), "a pass has too many rows");
    const auto& [inputs, outputs] = fitting->second;
    engine_.check(ort::Run(engine_.api, session_.get(), nullptr, inputs.names.data(), inputs.values.data(),
                           inputs.names.size(), outputs.names.data(), outputs.names.size(),
                           const_cast<ort::Value**>(outputs.values.data())));
  }

  Buffers buffers;

 private:
  struct Ports {
    std::vector<const char*> names;
    std::vector<ort::Value*> values;
  };

  Ports bind(const Json& tensors, const Sizes& sizes, const Buffers& given) {
    Ports ports;
    for (const auto& [port, tensor] : tensors.items()) {
      const Layout layout(tensor, sizes);
      const std::string name = port.substr(0, port.rfind(".updated"));  // such an output is its input's memory
      Owned<Buffer>& buffer = buffers[name];
      if (!buffer) buffer = given.count(name) ? given.at(name) : std::make_shared<Buffer>(layout);
      if (buffer->type != layout.type || buffer->bytes < layout.bytes)
        throw Damage("its graphs disagree about " + name);
      values_.push_back(engine_.value_of(layout, buffer->memory.bytes));
      ports.names.push_back(names_.insert(port).first->c_str());
      ports.values.push_back(values_.back().get());
    }
    return ports;
  }

  Engine& engine_;
  Owned<ort::Session> session_;
  std::set<std::string> names_;
  std::vector<Owned<ort::Value>> values_;
  std::map<int, std::pair<Ports, Ports>> bindings_;  // inputs and outputs, by rows
};

}  // namespace foretree::native
