// The CUDA driver: kernels that torch and Triton compile while they run. They compute nothing.
#include "entry.h"
#include "pace.h"
#include "unmodelled.h"

using namespace simulator;

namespace {

int functionAttribute(int which) {
  enum { kThreadsPerBlock = 0, kRegisters = 4 };
  return which == kThreadsPerBlock ? 1024 : which == kRegisters ? 32 : 0;
}

// The launchers ask for a pointer's address on the device, to refuse a tensor that is on the host.
// ncclMemFree asks for its device.
Error describePointer(void* out, int which, void* pointer) {
  enum { kDevicePointer = 3, kDeviceIndex = 9 };
  auto block = findBlock(pointer);
  if (!block) return kInvalidValue;
  switch (which) {
    case kDevicePointer:
      *static_cast<void**>(out) = pointer;
      return kOk;
    case kDeviceIndex:
      *static_cast<int*>(out) = block->device;
      return kOk;
    default:
      notModelled("attribute " + std::to_string(which) + " of cuPointerGetAttribute");
      return kNotSupported;
  }
}

}  // namespace

DEVICE_ENTRY(cuModuleLoad(intptr_t* module), *module = 1)
DEVICE_ENTRY(cuModuleLoadData(intptr_t* module), *module = 1)
DEVICE_ENTRY(cuModuleUnload(), )
DEVICE_ENTRY(cuModuleGetFunction(intptr_t* function), *function = 1)
DEVICE_ENTRY(cuFuncGetAttribute(int* value, int which), *value = functionAttribute(which))
DEVICE_ENTRY(cuFuncSetAttribute(), )
DEVICE_ENTRY(cuFuncSetCacheConfig(), )
DEVICE_ENTRY(cuCtxGetLimit(size_t* value), *value = 0)
DEVICE_ENTRY(cuCtxSetLimit(), )
DEVICE_ENTRY(cuPointerGetAttribute(void* out, int which, void* pointer),
             return describePointer(out, which, pointer))
DEVICE_ENTRY(cuLaunchKernel(void*, int, int, int, int, int, int, int, void* stream),
             launchTimed(streamOf(stream)))
