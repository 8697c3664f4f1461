// The entry points by which either runtime gives ONNX Runtime our operators.
#pragma once
#include "kernels.h"
#include "ort/api.h"
#include "system.h"

namespace foretree::ort {

FORETREE_EXPORT Status* RegisterCustomOps(SessionOptions* options, const ApiBase* base);

// Null if the threads cannot start. They stop once the handle is released and their last session has closed.
FORETREE_EXPORT void* foretree_start_workers(int threads);
FORETREE_EXPORT void foretree_release_workers(void* handle);

// Sessions that this thread opens from now on share these workers, and so must take turns; null ends that.
FORETREE_EXPORT void foretree_share_workers(void* handle);

}  // namespace foretree::ort
