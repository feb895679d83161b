// The CUDA runtime: devices and memory.
#include <cstdio>
#include <string>

#include "entry.h"

using namespace simulator;

namespace {

// What differs in cudaDeviceProp between CUDA 12 and 13.
struct PropertyLayout {
  size_t size, processors, threadsPerProcessor;
};

void fillProperties(char* out, int device, PropertyLayout layout) {
  auto put = [out](size_t offset, auto value) { memcpy(out + offset, &value, sizeof value); };
  memset(out, 0, layout.size);
  strcpy(out, "Simulated device");
  put(256, char(device + 1));  // uuid
  put(288, kDeviceMemory);     // totalGlobalMem
  put(296, size_t{49152});     // sharedMemPerBlock
  put(308, 32);                // warpSize
  put(320, 1024);              // maxThreadsPerBlock
  for (int axis = 0; axis < 3; ++axis) {
    put(324 + 4 * axis, 1024);   // maxThreadsDim
    put(336 + 4 * axis, 65535);  // maxGridSize
  }
  put(360, 8);  // major
  put(layout.processors, 108);
  put(layout.threadsPerProcessor, 2048);
}

struct PointerAttributes {
  enum { kUnregistered, kHost, kDevice } type;
  int device;
  void* devicePointer;
  void* hostPointer;
};

}  // namespace

SUCCEEDS(cudaGetDeviceCount(int* count), *count = kDevices)
SUCCEEDS(cudaGetDevice(int* device), *device = currentDevice())
SUCCEEDS(cudaDriverGetVersion(int* version), *version = kCudaVersion)
SUCCEEDS(cudaRuntimeGetVersion(int* version), *version = kCudaVersion)
SUCCEEDS(cudaGetLastError(), )
SUCCEEDS(cudaPeekAtLastError(), )
SUCCEEDS(cudaDeviceSynchronize(), synchronizeDevice())
SUCCEEDS(cudaDeviceSetLimit(), )
SUCCEEDS(cudaDeviceGetAttribute(int* value, int which), *value = attribute(which))
SUCCEEDS(cudaDeviceCanAccessPeer(int* can), *can = 0)
SUCCEEDS(cudaDeviceGetPCIBusId(char* text, int size, int device),
         snprintf(text, size, "0000:%02x:00.0", kFirstBus + device))
SUCCEEDS(cudaDeviceGetByPCIBusId(int* device, const char* text), *device = deviceAtBus(text))
SUCCEEDS(cudaDeviceGetStreamPriorityRange(int* least, int* most), *least = 0, *most = -5)
SUCCEEDS(cudaGetDeviceProperties(char* out, int device),
         fillProperties(out, device, {1008, 384, 604}))
SUCCEEDS(cudaGetDeviceProperties_v2(char* out, int device),
         fillProperties(out, device, {1032, 388, 624}))

SUCCEEDS(cudaMemGetInfo(size_t* free, size_t* total), *free = *total = kDeviceMemory)
SUCCEEDS(cudaHostRegister(), )
SUCCEEDS(cudaHostUnregister(), )
SUCCEEDS(cudaHostGetDevicePointer(void** out, void* pointer), *out = pointer)
SUCCEEDS(cudaMemPoolCreate(uintptr_t* pool), *pool = 8)
SUCCEEDS(cudaMemPoolSetAttribute(), )
SUCCEEDS(cudaMemPoolDestroy(), )
SUCCEEDS(cudaMemset(void* to, int value, size_t size), memset(to, value, size))
SUCCEEDS(cudaMemcpy(void* to, const void* from, size_t size), memmove(to, from, size))
SUCCEEDS(cudaMemsetAsync(void* to, int value, size_t size, void* stream),
         streamOf(stream)->pushOrRun([=] { memset(to, value, size); }))

extern "C" {

int cudaSetDevice(int device) { return selectDevice(device); }
int cudaMalloc(void** pointer, size_t size) { return allocate(pointer, size, false); }
int cudaHostAlloc(void** pointer, size_t size) { return allocate(pointer, size, true); }
int cudaFree(void* pointer) { return release(pointer); }
int cudaFreeHost(void* pointer) { return release(pointer); }

int cudaPointerGetAttributes(PointerAttributes* out, void* pointer) {
  *out = {PointerAttributes::kUnregistered, 0, pointer, pointer};
  if (auto block = findBlock(pointer)) {
    out->type = block->pinned ? PointerAttributes::kHost : PointerAttributes::kDevice;
    out->device = block->device;
  }
  return kOk;
}

// Pageable memory is read, or written, before the call returns.
int cudaMemcpyAsync(void* to, const void* from, size_t size, int, void* handle) {
  Stream* stream = streamOf(handle);
  if (findBlock(from)) {
    stream->pushOrRun([=] { memmove(to, from, size); });
  } else {
    std::string staged(static_cast<const char*>(from), size);
    stream->pushOrRun([=] { memcpy(to, staged.data(), size); });
  }
  if (!findBlock(to) && !stream->capture) stream->wait(stream->mark());
  return kOk;
}

// For tests. The second also tells the product that the device is simulated.
unsigned simulatedContexts() { return contexts(); }
size_t simulatedLiveBlocks() { return liveBlocks(); }

}  // extern "C"
