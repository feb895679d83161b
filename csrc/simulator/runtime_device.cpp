// The CUDA runtime: devices and memory.
#include <cstdio>
#include <string>

#include "entry.h"
#include "redirect.h"

using namespace simulator;

namespace {

// What differs in cudaDeviceProp between CUDA 12 and 13.
struct PropertyLayout {
  size_t size, processors, threadsPerProcessor, sharedMemoryPerProcessor, sharedMemoryOptIn;
};

void fillProperties(char* out, int device, PropertyLayout layout) {
  auto put = [out](size_t offset, auto value) { memcpy(out + offset, &value, sizeof value); };
  memset(out, 0, layout.size);
  strcpy(out, kDeviceName);
  put(256, char(device + 1));  // uuid
  put(288, kDeviceMemory);     // totalGlobalMem
  put(296, size_t{49152});     // sharedMemPerBlock
  put(304, 65536);             // regsPerBlock
  put(308, 32);                // warpSize
  put(320, 1024);              // maxThreadsPerBlock
  for (int axis = 0; axis < 3; ++axis) {
    put(324 + 4 * axis, 1024);   // maxThreadsDim
    put(336 + 4 * axis, 65535);  // maxGridSize
  }
  put(360, 8);  // major
  put(layout.processors, 108);
  put(layout.threadsPerProcessor, 2048);
  put(layout.sharedMemoryPerProcessor, size_t{167936});
  put(layout.sharedMemoryPerProcessor + 8, 65536);  // regsPerMultiprocessor
  put(layout.sharedMemoryOptIn, size_t{166912});
  put(layout.sharedMemoryOptIn + 16, 32);  // maxBlocksPerMultiProcessor
}

struct PointerAttributes {
  enum { kUnregistered, kHost, kDevice } type;
  int device;
  void* devicePointer;
  void* hostPointer;
};

PointerAttributes describe(void* pointer) {
  auto block = findBlock(pointer);
  if (!block) return {PointerAttributes::kUnregistered, 0, pointer, pointer};
  auto type = block->pinned ? PointerAttributes::kHost : PointerAttributes::kDevice;
  return {type, block->device, pointer, pointer};
}

// Pageable memory is read, or written, before the call returns.
void copy(void* to, const void* from, size_t size, Stream* stream) {
  if (findBlock(from)) {
    stream->pushOrRun([=] { memmove(to, from, size); });
  } else {
    std::string staged(static_cast<const char*>(from), size);
    stream->pushOrRun([=] { memcpy(to, staged.data(), size); });
  }
  if (!findBlock(to) && !stream->capture) stream->wait(stream->mark());
}

// It comes after the work on the default stream, and the host waits for it.
void copyNow(void* to, const void* from, size_t size) {
  Stream* stream = streamOf(nullptr);
  copy(to, from, size, stream);
  stream->wait(stream->mark());
}

}  // namespace

HOST_ENTRY(cudaGetDeviceCount(int* count), redirectSharedRuntime(), *count = kDevices)
HOST_ENTRY(cudaSetDevice(int device), return selectDevice(device))
HOST_ENTRY(cudaGetDevice(int* device), *device = currentDevice())
HOST_ENTRY(cudaDriverGetVersion(int* version), *version = kCudaVersion)
HOST_ENTRY(cudaRuntimeGetVersion(int* version), *version = kCudaVersion)
DEVICE_ENTRY(cudaGetLastError(), )
DEVICE_ENTRY(cudaPeekAtLastError(), )
DEVICE_ENTRY(cudaDeviceSynchronize(),
             if (Error error = synchronizeDevice(currentDevice())) return error)
DEVICE_ENTRY(cudaDeviceSetLimit(), )
HOST_ENTRY(cudaDeviceGetAttribute(int* value, int which), *value = attribute(which))
HOST_ENTRY(cudaDeviceCanAccessPeer(int* can), *can = 0)
HOST_ENTRY(cudaDeviceGetPCIBusId(char* text, int size, int device),
           snprintf(text, size, "0000:%02x:00.0", kFirstBus + device))
HOST_ENTRY(cudaDeviceGetByPCIBusId(int* device, const char* text), *device = deviceAtBus(text))
DEVICE_ENTRY(cudaDeviceGetStreamPriorityRange(int* least, int* most), *least = 0, *most = -5)
HOST_ENTRY(cudaGetDeviceProperties(char* out, int device),
           fillProperties(out, device, {1008, 384, 604, 624, 672}))
HOST_ENTRY(cudaGetDeviceProperties_v2(char* out, int device),
           fillProperties(out, device, {1032, 388, 624, 640, 696}))

DEVICE_ENTRY(cudaMemGetInfo(size_t* free, size_t* total), *total = kDeviceMemory,
             *free = kDeviceMemory - std::min(allocatedBytes(currentDevice()), kDeviceMemory))
DEVICE_ENTRY(cudaHostRegister(), )
DEVICE_ENTRY(cudaHostUnregister(), )
DEVICE_ENTRY(cudaHostGetDevicePointer(void** out, void* pointer), *out = pointer)
DEVICE_ENTRY(cudaMemPoolCreate(uintptr_t* pool), *pool = 8)
DEVICE_ENTRY(cudaMemPoolSetAttribute(), )
DEVICE_ENTRY(cudaMemPoolDestroy(), )
DEVICE_ENTRY(cudaMemset(void* to, int value, size_t size),
             streamOf(nullptr)->pushOrRun([=] { memset(to, value, size); }))
DEVICE_ENTRY(cudaMemcpy(void* to, const void* from, size_t size), copyNow(to, from, size))
DEVICE_ENTRY(cudaMemsetAsync(void* to, int value, size_t size, void* stream),
             streamOf(stream)->pushOrRun([=] { memset(to, value, size); }))

DEVICE_ENTRY(cudaMemcpyAsync(void* to, const void* from, size_t size, int, void* stream),
             copy(to, from, size, streamOf(stream)))
DEVICE_ENTRY(cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t size, void* stream),
             copy(to, from, size, streamOf(stream)))
DEVICE_ENTRY(cudaMalloc(void** pointer, size_t size), return allocate(pointer, size, false))
DEVICE_ENTRY(cudaHostAlloc(void** pointer, size_t size), return allocate(pointer, size, true))
DEVICE_ENTRY(cudaMallocHost(void** pointer, size_t size), return allocate(pointer, size, true))
DEVICE_ENTRY(cudaFree(void* pointer), return release(pointer))
DEVICE_ENTRY(cudaFreeHost(void* pointer), return release(pointer))
DEVICE_ENTRY(cudaPointerGetAttributes(void* out, void* pointer),
             *static_cast<PointerAttributes*>(out) = describe(pointer))

extern "C" {

// For tests. The second also tells the product that the device is simulated.
unsigned simulatedContexts() { return contexts(); }
size_t simulatedLiveBlocks() { return liveBlocks(); }

}  // extern "C"
