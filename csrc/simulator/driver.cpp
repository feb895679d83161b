// The CUDA driver, and the look-up through which NCCL and torch reach it.
// A context's handle is its device's index plus one.
#include <string>

#include "entry.h"
#include "kernel.h"
#include "redirect.h"
#include "unmodelled.h"

using namespace simulator;

extern "C" int cudaStreamQuery(void* stream);
extern "C" int cudaStreamSynchronize(void* stream);
extern "C" int cudaEventQuery(void* event);
extern "C" int cudaEventRecord(void* event, void* stream);
extern "C" int cudaEventDestroy(void* event);
extern "C" int cudaMemGetInfo(size_t* free, size_t* total);

namespace {

void lookUp(const std::string& name, void** function, int* status) {
  *function = entryPoint(name.c_str());
  if (!*function) *function = entryPoint((name + "_v2").c_str());
  if (!*function) *function = refusal(name, kNotSupported);
  if (status) *status = 0;
}

const char* errorText(int error) {
  if (error == kIllegalAddress) return "an illegal memory access was encountered";
  return error == kNotSupported ? "not modelled by the simulated device" : "simulated CUDA error";
}

int initialize() { return forkedAfterUse() ? kNotInitialized : kOk; }

}  // namespace

HOST_ENTRY(cudaGetDriverEntryPoint(const char* name, void** function, uint64_t, int* status),
           lookUp(name, function, status))
HOST_ENTRY(cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, uint64_t,
                                            int* status),
           lookUp(name, function, status))

HOST_ENTRY(cuInit(), return initialize())
HOST_ENTRY(cuDriverGetVersion(int* version), *version = kCudaVersion)
HOST_ENTRY(cuGetErrorString(int error, const char** text), *text = errorText(error))
HOST_ENTRY(cuGetErrorName(int error, const char** text), *text = errorText(error))
HOST_ENTRY(cuDeviceGetCount(int* count), *count = kDevices; return initialize())
HOST_ENTRY(cuDeviceGet(int* device, int index), *device = index)
HOST_ENTRY(cuDeviceGetAttribute(int* value, int which), *value = attribute(which))
HOST_ENTRY(cuDeviceGetUuid(char* uuid, int device), memset(uuid, 0, 16), *uuid = char(device + 1))
HOST_ENTRY(cuDevicePrimaryCtxRetain(intptr_t* context, int device), *context = device + 1)
HOST_ENTRY(cuDevicePrimaryCtxRelease(), )
HOST_ENTRY(cuDevicePrimaryCtxRelease_v2(), )
HOST_ENTRY(cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active), *flags = 0,
           *active = contexts() >> device & 1)
HOST_ENTRY(cuCtxGetCurrent(intptr_t* context), *context = currentDevice() + 1)
HOST_ENTRY(cuCtxSetCurrent(intptr_t context), if (context) return selectDevice(int(context) - 1))
HOST_ENTRY(cuCtxGetDevice(int* device), *device = currentDevice();
           if (!(contexts() >> *device & 1)) return kInvalidContext)

HOST_ENTRY(cuThreadExchangeStreamCaptureMode(), )

// NCCL 2.32.7 asks which fabrics a device is in, and goes on without any if it is refused.
HOST_ENTRY(cuDeviceGetCliqueCount(), return kNotSupported)

// torch listens to the driver's log to add to its error messages. This driver logs nothing.
HOST_ENTRY(cuLogsRegisterCallback(), )
HOST_ENTRY(cuLogsUnregisterCallback(), )

// NVRTC asks for the driver's private tables, and compiles without them if it is refused.
HOST_ENTRY(cuGetExportTable(void** table), *table = nullptr; return kNotSupported)

HOST_ENTRY(cuMemGetAllocationGranularity(size_t* bytes), *bytes = 2 << 20)

DEVICE_ENTRY(cuCtxSynchronize(), if (Error error = synchronizeDevice()) return error)
DEVICE_ENTRY(cuStreamCreate(Stream** stream), *stream = newStream())
DEVICE_ENTRY(cuStreamQuery(void* stream), return cudaStreamQuery(stream))
DEVICE_ENTRY(cuStreamSynchronize(void* stream), return cudaStreamSynchronize(stream))
DEVICE_ENTRY(cuEventQuery(void* event), return cudaEventQuery(event))
DEVICE_ENTRY(cuEventRecord(void* event, void* stream), return cudaEventRecord(event, stream))
DEVICE_ENTRY(cuEventDestroy_v2(void* event), return cudaEventDestroy(event))
DEVICE_ENTRY(cuMemAlloc_v2(void** pointer, size_t size), return allocate(pointer, size, false))
DEVICE_ENTRY(cuMemGetInfo_v2(size_t* free, size_t* total), return cudaMemGetInfo(free, total))
DEVICE_ENTRY(cuLaunchKernelEx(const LaunchConfig* config, void* kernel, void** parameters,
                              void** extra),
             launchKernel(kernel, extra ? extra + 1 : parameters, config->stream))
