// How a client finds the driver's functions by name. NCCL and torch ask the runtime, and
// cuda.bindings asks the driver. Every name is found: one that is not modelled gets a refusal.
#include <string>

#include "entry.h"
#include "redirect.h"
#include "unmodelled.h"

using namespace simulator;

namespace {

// For a client that does not say which version of CUDA it was written for.
constexpr int kNoVersion = 0;

// From the version `since`, a name stands for its "_v2", which has other parameters.
struct Revision {
  const char* name;
  int since;
};

// Only functions whose first form is modelled are here. For the others, "_v2" is all there is.
constexpr Revision kRevisions[] = {
    {"cuCtxGetDevice", 13000},
    {"cuCtxSynchronize", 13000},
    {"cuStreamGetCtx", 12050},
};

std::string symbolFor(const std::string& name, int version) {
  for (const Revision& revision : kRevisions) {
    if (name == revision.name && version >= revision.since) return name + "_v2";
  }
  return name;
}

void* driverFunction(const std::string& name, int version) {
  std::string symbol = symbolFor(name, version);
  if (void* function = entryPoint(symbol.c_str())) return function;
  if (void* function = entryPoint((symbol + "_v2").c_str())) return function;
  return refusal(symbol, kNotSupported);
}

void found(void* answer, void** function, int* status) {
  *function = answer;
  if (status) *status = 0;
}

// torch's own kernels are known to compute nothing. A client that asks the driver itself, as CuPy
// does, may not know that, so its launches say so.
void sayThatNothingIsComputed() {
  notModelled("the values that the kernels of CuPy and cuda.core compute");
}

extern "C" int cuLaunchKernel(void*, int, int, int, int, int, int, int, void* stream);
extern "C" int cuLaunchKernelEx(const LaunchConfig*, void* kernel, void** parameters, void** extra);

int launchAloud(void* kernel, int, int, int, int, int, int, int, void* stream) {
  sayThatNothingIsComputed();
  return cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, stream);
}

int launchExAloud(const LaunchConfig* config, void* kernel, void** parameters, void** extra) {
  sayThatNothingIsComputed();
  return cuLaunchKernelEx(config, kernel, parameters, extra);
}

void* procAddress(const std::string& name, int version) {
  if (name == "cuLaunchKernel") return reinterpret_cast<void*>(launchAloud);
  if (name == "cuLaunchKernelEx") return reinterpret_cast<void*>(launchExAloud);
  return driverFunction(name, version);
}

}  // namespace

HOST_ENTRY(cudaGetDriverEntryPoint(const char* name, void** function, uint64_t, int* status),
           found(driverFunction(name, kNoVersion), function, status))
HOST_ENTRY(cudaGetDriverEntryPointByVersion(const char* name, void** function, int version,
                                            uint64_t, int* status),
           found(driverFunction(name, version), function, status))
HOST_ENTRY(cuGetProcAddress(const char* name, void** function, int version),
           found(procAddress(name, version), function, nullptr))
HOST_ENTRY(cuGetProcAddress_v2(const char* name, void** function, int version, uint64_t,
                               int* status),
           found(procAddress(name, version), function, status))
