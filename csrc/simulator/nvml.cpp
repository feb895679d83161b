// NVML, as far as NCCL and torch ask it. A device's handle is its index plus one.
#include "machine.h"

// Defines an entry point that runs the given statements and succeeds.
#define SUCCEEDS(signature, ...) \
  extern "C" int signature {     \
    __VA_ARGS__;                 \
    return 0;                    \
  }

using namespace simulator;

constexpr int kNvmlNotSupported = 3;
constexpr int kPeerAccessNotSupported = 5;

SUCCEEDS(nvmlInit(), )
SUCCEEDS(nvmlInit_v2(), )
SUCCEEDS(nvmlShutdown(), )
SUCCEEDS(nvmlDeviceGetCount(unsigned* count), *count = kDevices)
SUCCEEDS(nvmlDeviceGetCount_v2(unsigned* count), *count = kDevices)
SUCCEEDS(nvmlDeviceGetHandleByIndex(unsigned index, uintptr_t* handle), *handle = index + 1)
SUCCEEDS(nvmlDeviceGetHandleByPciBusId(const char* bus, uintptr_t* handle),
         *handle = deviceAtBus(bus) + 1)
SUCCEEDS(nvmlDeviceGetHandleByPciBusId_v2(const char* bus, uintptr_t* handle),
         *handle = deviceAtBus(bus) + 1)
SUCCEEDS(nvmlSystemGetCudaDriverVersion_v2(int* version), *version = kCudaVersion)
SUCCEEDS(nvmlDeviceGetIndex(uintptr_t handle, unsigned* index), *index = handle - 1)
SUCCEEDS(nvmlDeviceGetCudaComputeCapability(uintptr_t, int* major, int* minor), *major = 8,
         *minor = 0)
SUCCEEDS(nvmlDeviceGetP2PStatus(uintptr_t, uintptr_t, int, int* status),
         *status = kPeerAccessNotSupported)

extern "C" {

const char* nvmlErrorString() { return "not modelled"; }
int nvmlDeviceGetNvLinkState() { return kNvmlNotSupported; }
int nvmlDeviceGetNvLinkCapability() { return kNvmlNotSupported; }
int nvmlDeviceGetNvLinkRemoteDeviceType() { return kNvmlNotSupported; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return kNvmlNotSupported; }
int nvmlDeviceGetComputeRunningProcesses() { return kNvmlNotSupported; }
int nvmlDeviceGetFieldValues() { return kNvmlNotSupported; }
int nvmlDeviceGetPciInfo_v3() { return kNvmlNotSupported; }
int nvmlDeviceGetPciInfoExt() { return kNvmlNotSupported; }

}  // extern "C"
