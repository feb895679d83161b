// The CUDA driver. A context's handle is its device's index plus one.
#include <dlfcn.h>

#include <cstdio>
#include <string>

#include "entry.h"
#include "kernel.h"
#include "unmodelled.h"

using namespace simulator;

extern "C" {

int cudaDeviceGetPCIBusId(char* text, int size, int device);
int cudaDeviceGetStreamPriorityRange(int* least, int* most);
int cudaEventDestroy(void* event);
int cudaEventElapsedTime(float* milliseconds, void* start, void* end);
int cudaEventQuery(void* event);
int cudaEventRecord(void* event, void* stream);
int cudaEventSynchronize(void* event);
int cudaMemGetInfo(size_t* free, size_t* total);
int cudaStreamQuery(void* stream);
int cudaStreamSynchronize(void* stream);
int cudaStreamWaitEvent(void* stream, void* event);

}  // extern "C"

namespace {

const char* errorText(int error) {
  if (error == kIllegalAddress) return "an illegal memory access was encountered";
  return error == kNotSupported ? "not modelled by the simulated device" : "simulated CUDA error";
}

// The null context stands for the current one.
int deviceOf(intptr_t context) { return context ? int(context) - 1 : currentDevice(); }

// Only NVIDIA's own code asks for the driver's private tables. NVRTC compiles without them. In a
// Python extension, such as CuPy's for CUB, it is a static runtime, and all its calls then fail.
Error refusePrivateTable(const void* caller) {
  Dl_info library;
  if (dladdr(caller, &library) && strstr(library.dli_fname, ".cpython-")) {
    notModelled(std::string("the CUDA runtime that is linked into ") + library.dli_fname);
  }
  return kNotSupported;
}

int initialize() { return forkedAfterUse() ? kNotInitialized : kOk; }

}  // namespace

HOST_ENTRY(cuInit(), return initialize())
HOST_ENTRY(cuDriverGetVersion(int* version), *version = kCudaVersion)
HOST_ENTRY(cuGetErrorString(int error, const char** text), *text = errorText(error))
HOST_ENTRY(cuGetErrorName(int error, const char** text), *text = errorText(error))
HOST_ENTRY(cuDeviceGetCount(int* count), *count = kDevices; return initialize())
HOST_ENTRY(cuDeviceGet(int* device, int index), *device = index)
HOST_ENTRY(cuDeviceGetAttribute(int* value, int which), *value = attribute(which))
HOST_ENTRY(cuDeviceGetName(char* text, int size), snprintf(text, size, "%s", kDeviceName))
HOST_ENTRY(cuDeviceGetPCIBusId(char* text, int size, int device),
           return cudaDeviceGetPCIBusId(text, size, device))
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
HOST_ENTRY(cuCtxGetDevice_v2(int* device, intptr_t context),
           if (!context) return cuCtxGetDevice(device);
           *device = deviceOf(context))
DEVICE_ENTRY(cuCtxGetStreamPriorityRange(int* least, int* most),
             return cudaDeviceGetStreamPriorityRange(least, most))

HOST_ENTRY(cuThreadExchangeStreamCaptureMode(), )

// NCCL 2.32.7 asks which fabrics a device is in, and goes on without any if it is refused.
HOST_ENTRY(cuDeviceGetCliqueCount(), return kNotSupported)

// torch listens to the driver's log to add to its error messages. This driver logs nothing.
HOST_ENTRY(cuLogsRegisterCallback(), )
HOST_ENTRY(cuLogsUnregisterCallback(), )

HOST_ENTRY(cuGetExportTable(void** table), *table = nullptr;
           return refusePrivateTable(__builtin_return_address(0)))

HOST_ENTRY(cuMemGetAllocationGranularity(size_t* bytes), *bytes = 2 << 20)

DEVICE_ENTRY(cuCtxSynchronize(), if (Error error = synchronizeDevice(currentDevice())) return error)
HOST_ENTRY(cuCtxSynchronize_v2(intptr_t context),
           if (Error error = synchronizeDevice(deviceOf(context))) return error;
           return stickyError(deviceOf(context)))
DEVICE_ENTRY(cuStreamCreate(Stream** stream, unsigned flags), *stream = newStream(flags))
DEVICE_ENTRY(cuStreamCreateWithPriority(Stream** stream, unsigned flags, int priority),
             *stream = newStream(flags, priority))
DEVICE_ENTRY(cuStreamDestroy_v2(), )
DEVICE_ENTRY(cuStreamGetCtx(void* stream, intptr_t* context),
             *context = streamOf(stream)->device + 1)
DEVICE_ENTRY(cuStreamGetCtx_v2(void* stream, intptr_t* context, void** greenContext),
             *greenContext = nullptr;
             return cuStreamGetCtx(stream, context))
DEVICE_ENTRY(cuStreamGetDevice(void* stream, int* device), *device = streamOf(stream)->device)
DEVICE_ENTRY(cuStreamGetFlags(void* stream, unsigned* flags), *flags = streamOf(stream)->flags)
DEVICE_ENTRY(cuStreamGetPriority(void* stream, int* priority),
             *priority = streamOf(stream)->priority)
DEVICE_ENTRY(cuStreamWaitEvent(void* stream, void* event),
             return cudaStreamWaitEvent(stream, event))
DEVICE_ENTRY(cuStreamQuery(void* stream), return cudaStreamQuery(stream))
DEVICE_ENTRY(cuStreamSynchronize(void* stream), return cudaStreamSynchronize(stream))
DEVICE_ENTRY(cuEventQuery(void* event), return cudaEventQuery(event))
DEVICE_ENTRY(cuEventRecord(void* event, void* stream), return cudaEventRecord(event, stream))
DEVICE_ENTRY(cuEventSynchronize(void* event), return cudaEventSynchronize(event))
DEVICE_ENTRY(cuEventElapsedTime(float* milliseconds, void* start, void* end),
             return cudaEventElapsedTime(milliseconds, start, end))
DEVICE_ENTRY(cuEventDestroy_v2(void* event), return cudaEventDestroy(event))
DEVICE_ENTRY(cuMemAlloc_v2(void** pointer, size_t size), return allocate(pointer, size, false))
DEVICE_ENTRY(cuMemFree_v2(void* pointer), return release(pointer))
DEVICE_ENTRY(cuMemGetInfo_v2(size_t* free, size_t* total), return cudaMemGetInfo(free, total))
DEVICE_ENTRY(cuLaunchKernelEx(const LaunchConfig* config, void* kernel, void** parameters,
                              void** extra),
             launchKernel(kernel, extra ? extra + 1 : parameters, config->stream))
