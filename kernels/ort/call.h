// One call of an operator: its tensors, checked as they are read. A failed check becomes ONNX Runtime's error.
#pragma once
#include <initializer_list>
#include <stdexcept>
#include <string>

#include "kernels.h"
#include "ort/api.h"
#include "workers.h"

namespace foretree::ort {

inline void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(what);
}

inline void check(const Api* api, Status* status) {
  if (!status) return;
  const std::string message = GetErrorMessage(api, status);
  ReleaseStatus(api, status);
  throw std::runtime_error(message);
}

constexpr int64_t kAnySize = -1;
constexpr int64_t kMaxSize = 1 << 24;  // of one axis, so that the kernels' int arithmetic cannot overflow

struct Tensor {
  void* data = nullptr;
  Type type = kAny;
  const int64_t* sizes = nullptr;
  size_t rank = 0;

  bool present() const { return type != kAny; }
  int operator[](size_t axis) const { return int(sizes[axis]); }
  template <class T>
  T* as() const {
    return static_cast<T*>(data);
  }
  size_t count() const {
    size_t product = 1;
    for (size_t axis = 0; axis < rank; ++axis) product *= sizes[axis];
    return product;
  }
  // An absent optional input has every shape.
  const Tensor& shaped(std::initializer_list<int64_t> expected, const char* what) const {
    if (!present()) return *this;
    bool fits = rank == expected.size();
    for (size_t axis = 0; fits && axis < rank; ++axis) {
      const int64_t size = expected.begin()[axis];
      fits = sizes[axis] > 0 && sizes[axis] <= kMaxSize && (size == kAnySize || size == sizes[axis]);
    }
    if (!fits) throw std::invalid_argument(std::string("wrong shape of ") + what);
    return *this;
  }
};

class Call {
 public:
  // With no workers, it runs on the session's own threads.
  Call(const Api* api, Context* context, Workers* workers) : api_(api), context_(context), workers_(workers) {
    check(api, KernelContext_GetInputCount(api, context, &inputs_));
  }

  // Inputs come in order.
  Tensor next() {
    const Value* value = nullptr;
    if (next_ < inputs_) check(api_, KernelContext_GetInput(api_, context_, next_++, &value));
    Tensor tensor;
    if (!value) return tensor;
    check(api_, GetTensorElementTypeAndShapeDataReference(api_, value, &tensor.type, &tensor.sizes, &tensor.rank));
    check(api_, GetTensorMutableData(api_, const_cast<Value*>(value), &tensor.data));
    return tensor;
  }
  Tensor next(std::initializer_list<int64_t> shape, const char* what) { return next().shaped(shape, what); }

  // The count of rows that are not padding.
  int next_live(int rows) {
    const int live = *next({1}, "the live count").as<int32_t>();
    require(live >= 0 && live <= rows, "the live count is out of range");
    return live;
  }

  template <class T>
  T* output(size_t index, const int64_t* sizes, size_t rank) {
    Value* value = nullptr;
    void* data = nullptr;
    check(api_, KernelContext_GetOutput(api_, context_, index, sizes, rank, &value));
    require(value, "an output is missing");
    check(api_, GetTensorMutableData(api_, value, &data));
    return static_cast<T*>(data);
  }
  template <class T>
  T* output(size_t index, std::initializer_list<int64_t> shape) {
    return output<T>(index, shape.begin(), shape.size());
  }

  void reading(const Matrix& matrix) const {
    if (workers_) workers_->reading(matrix.values, size_t(matrix.panels) * kPanel * matrix.inputs * matrix.bits / 8);
  }

  Pool pool() const {
    if (workers_) return workers_->pool();
    return {[](const void* self, void (*task)(void*, size_t), size_t count, void* data) {
              const Call& call = *static_cast<const Call*>(self);
              check(call.api_, KernelContext_ParallelFor(call.api_, call.context_, task, count, size_t{0}, data));
            },
            this, 1};
  }

 private:
  const Api* api_;
  Context* context_;
  Workers* workers_;
  size_t inputs_ = 0, next_ = 0;
};

class Attributes {
 public:
  Attributes(const Api* api, const KernelInfo* info) : api_(api), info_(info) {}

  int integer(const char* name, int64_t least, int64_t most) const {
    int64_t value = 0;
    check(api_, KernelInfoGetAttribute_int64(api_, info_, name, &value));
    if (value < least || value > most) throw std::invalid_argument(std::string(name) + " is out of range");
    return int(value);
  }
  // For those that the graphs of earlier releases lack.
  bool flag(const char* name) const {
    int64_t value = 0;
    if (Status* absent = KernelInfoGetAttribute_int64(api_, info_, name, &value)) ReleaseStatus(api_, absent);
    return value;
  }
  float real(const char* name) const {
    float value = 0;
    check(api_, KernelInfoGetAttribute_float(api_, info_, name, &value));
    return value;
  }

 private:
  const Api* api_;
  const KernelInfo* info_;
};

}  // namespace foretree::ort
