// NVIDIA's math libraries. A program must make a handle before it computes anything, so that is
// when the rest of a library is redirected.
#include <mutex>

#include "faults.h"
#include "machine.h"
#include "pace.h"
#include "redirect.h"
#include "unmodelled.h"

using namespace simulator;

namespace {

constexpr int kCublasExecutionFailed = 13, kCudnnNotSupported = 3000, kCudnnExecutionFailed = 5000;

template <typename Function>
void* address(Function* function) {
  return reinterpret_cast<void*>(function);
}

bool contains(std::string_view text, const char* part) { return text.find(part) != text.npos; }

int doNothing() { return 0; }

int makeHandle(intptr_t* handle) {
  *handle = 1;
  return 0;
}

// All handles are alike, so the stream that a thread last gave to any of them stands for its own.
thread_local void* handlesStream = nullptr;

int setStream(void*, void* stream) {
  handlesStream = stream;
  return 0;
}

int launchOn(void* stream, int failure) {
  if (stickyError(currentDevice())) return failure;
  launchTimed(streamOf(stream));
  return 0;
}

// cuBLAS and cuBLASLt succeed and compute nothing.

using P = void*;

int compute() { return launchOn(handlesStream, kCublasExecutionFailed); }

int multiply(P, P, P, P, P, P, P, P, P, P, P, P, P, P, size_t, void* stream) {
  return launchOn(stream, kCublasExecutionFailed);
}

int defaultMode(void*, int* mode) { return *mode = 0; }

int findAlgorithm(void*, void*, void*, void*, void*, void*, void*, int, char* results, int* found) {
  constexpr size_t kResultSize = 96;  // Of cublasLtMatmulHeuristicResult_t.
  memset(results, 0, kResultSize);
  *found = 1;
  return 0;
}

void* cublasFunction(std::string_view name) {
  if (!startsWith(name, "cublas") || contains(name, "Version") || contains(name, "Property") ||
      contains(name, "GetStatus")) {
    return nullptr;  // These need no device.
  }
  if (contains(name, "Create")) return address(makeHandle);
  if (name == "cublasSetStream_v2") return address(setStream);
  if (name == "cublasLtMatmul") return address(multiply);
  if (name == "cublasLtMatmulAlgoGetHeuristic") return address(findAlgorithm);
  if (name == "cublasGetMathMode" || name == "cublasGetPointerMode_v2") return address(defaultMode);
  if (contains(name, "Get")) return refusal(name.data(), kCublasExecutionFailed);
  return contains(name, "Set") || contains(name, "Destroy") ? address(doNothing) : address(compute);
}

// So does cuDNN, for convolutions and batch normalization. Each graph has one engine, which needs
// no workspace.

int graphAttribute(void*, int attribute, int type, int64_t wanted, int64_t* count,
                   int64_t* values) {
  enum { kInt64 = 3, kDescriptor = 15, kEngineCount = 802 };
  if (count) *count = type == kInt64 || type == kDescriptor;
  if (type == kInt64 && wanted > 0) *values = attribute == kEngineCount;
  return 0;
}

void* cudnnFunction(std::string_view name) {
  if (!startsWith(name, "cudnn") || contains(name, "Version") || contains(name, "Property") ||
      contains(name, "ErrorString")) {
    return nullptr;
  }
  if (name == "cudnnBackendCreateDescriptor") {
    return address(+[](int, intptr_t* descriptor) { return makeHandle(descriptor); });
  }
  if (name == "cudnnBackendGetAttribute") return address(graphAttribute);
  if (name == "cudnnGetBatchNormalizationTrainingExReserveSpaceSize") {
    return address(+[](P, P, P, P, P, size_t* bytes) { return int(*bytes = 0); });
  }
  if (name == "cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize") {
    return address(+[](P, P, P, P, P, P, P, P, size_t* bytes) { return int(*bytes = 0); });
  }
  if (name == "cudnnGetBatchNormalizationBackwardExWorkspaceSize") {
    return address(+[](P, P, P, P, P, P, P, P, P, P, size_t* bytes) { return int(*bytes = 0); });
  }
  if (name == "cudnnSetStream") return address(setStream);
  if (name == "cudnnGetStream") {
    return address(+[](P, P* stream) { return *stream = nullptr, 0; });
  }
  if (contains(name, "Get") || contains(name, "Find")) {
    return refusal(name.data(), kCudnnNotSupported);
  }
  if (contains(name, "Execute") || contains(name, "Forward") || contains(name, "Backward")) {
    return address(+[] { return launchOn(handlesStream, kCudnnExecutionFailed); });
  }
  return contains(name, "Create") ? address(makeHandle) : address(doNothing);
}

int refuse(const char* entry, const char* library, int code) {
  waitIfBlocked(entry);
  notModelled(library);
  return code;
}

}  // namespace

extern "C" {

int cublasCreate_v2(intptr_t* handle) {
  waitIfBlocked(__func__);
  static std::once_flag once;
  std::call_once(once, [] { redirectLibrary("libcublas", cublasFunction); });
  return makeHandle(handle);
}

int cublasLtCreate(intptr_t* handle) {
  waitIfBlocked(__func__);
  return cublasCreate_v2(handle);
}

int cudnnCreate(intptr_t* handle) {
  waitIfBlocked(__func__);
  static std::once_flag once;
  std::call_once(once, [] { redirectLibrary("libcudnn.so", cudnnFunction); });
  return makeHandle(handle);
}

// The callers of these read sizes and status values that a library would have to compute. Each
// returns its own code for "not supported".
int cusolverDnCreate() { return refuse(__func__, "cuSOLVER", 9); }
int cusparseCreate() { return refuse(__func__, "cuSPARSE", 10); }
int cufftCreate() { return refuse(__func__, "cuFFT", 16); }

// The profiler's library crashes on a driver that has no private tables, so torch never reaches it.
#define REFUSE_CUPTI(name) \
  int cupti##name() { return refuse(__func__, "CUPTI, so a profile has no device events", 27); }
REFUSE_CUPTI(GetVersion)
REFUSE_CUPTI(Subscribe)
REFUSE_CUPTI(Unsubscribe)
REFUSE_CUPTI(EnableCallback)
REFUSE_CUPTI(EnableDomain)
REFUSE_CUPTI(Finalize)
REFUSE_CUPTI(ActivityEnable)
REFUSE_CUPTI(ActivityDisable)
REFUSE_CUPTI(ActivityEnableCudaEventDeviceTimestamps)
REFUSE_CUPTI(ActivityEnableDriverApi)
REFUSE_CUPTI(ActivityEnableRuntimeApi)
REFUSE_CUPTI(ActivityFlushAll)
REFUSE_CUPTI(ActivityGetNumDroppedRecords)
REFUSE_CUPTI(ActivityPopExternalCorrelationId)
REFUSE_CUPTI(ActivityPushExternalCorrelationId)
REFUSE_CUPTI(ActivityRegisterCallbacks)
REFUSE_CUPTI(ActivityRegisterTimestampCallback)
REFUSE_CUPTI(ActivitySetAttribute)

}  // extern "C"
