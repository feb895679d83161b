// The CUDA driver, and the look-up through which NCCL and torch reach it.
// A context's handle is its device's index plus one.
#include <dlfcn.h>

#include <string>

#include "entry.h"

using namespace simulator;

namespace {

int notModelled() { return kNotSupported; }

void* driverFunction(const std::string& name) {
  void* function = entryPoint(name.c_str());
  if (!function) function = entryPoint((name + "_v2").c_str());
  return function ? function : reinterpret_cast<void*>(&notModelled);
}

void lookUp(const char* name, void** function, int* status) {
  *function = driverFunction(name);
  if (status) *status = 0;
}

}  // namespace

void* simulator::entryPoint(const char* name) {
  static void* self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  return dlsym(self, name);
}

SUCCEEDS(cudaGetDriverEntryPoint(const char* name, void** function, uint64_t, int* status),
         lookUp(name, function, status))
SUCCEEDS(cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, uint64_t,
                                          int* status),
         lookUp(name, function, status))

SUCCEEDS(cuDriverGetVersion(int* version), *version = kCudaVersion)
SUCCEEDS(cuGetErrorString(int, const char** text), *text = "not modelled")
SUCCEEDS(cuGetErrorName(int, const char** text), *text = "not modelled")
SUCCEEDS(cuDeviceGet(int* device, int index), *device = index)
SUCCEEDS(cuDeviceGetAttribute(int* value, int which), *value = attribute(which))
SUCCEEDS(cuDeviceGetUuid(char* uuid, int device), memset(uuid, 0, 16), *uuid = char(device + 1))
SUCCEEDS(cuDevicePrimaryCtxRetain(intptr_t* context, int device), *context = device + 1)
SUCCEEDS(cuDevicePrimaryCtxRelease(), )
SUCCEEDS(cuDevicePrimaryCtxRelease_v2(), )
SUCCEEDS(cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active), *flags = 0,
         *active = contexts() >> device & 1)
SUCCEEDS(cuCtxGetCurrent(intptr_t* context), *context = currentDevice() + 1)
SUCCEEDS(cuCtxGetDevice(int* device), *device = currentDevice())
SUCCEEDS(cuCtxSynchronize(), synchronizeDevice())
SUCCEEDS(cuStreamCreate(Stream** stream), *stream = newStream())
SUCCEEDS(cuLaunchKernelEx(const LaunchConfig* config, void*, void** parameters, void** extra),
         launchCollective(config->stream, extra ? extra[1] : parameters[0]))

extern "C" {

int cudaStreamQuery(void* stream);
int cudaEventQuery(void* event);

int cuInit() { return forkedAfterUse() ? kNotInitialized : kOk; }
int cuStreamQuery(void* stream) { return cudaStreamQuery(stream); }
int cuEventQuery(void* event) { return cudaEventQuery(event); }
int cuMemAlloc_v2(void** pointer, size_t size) { return allocate(pointer, size, false); }
int cuCtxSetCurrent(intptr_t context) { return context ? selectDevice(int(context) - 1) : kOk; }

int cuDeviceGetCount(int* count) {
  *count = kDevices;
  return cuInit();
}

}  // extern "C"
