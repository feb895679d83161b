// Stalls a stream until the host says otherwise: a stuck device that needs no second GPU.
#include <cuda_runtime.h>

namespace {

volatile int* released = nullptr;

__global__ void spin(volatile int* flag) {
  while (*flag == 0) {
  }
}

}  // namespace

extern "C" int stallStream(void* stream) {
  void* flag = nullptr;
  if (cudaError_t error = cudaHostAlloc(&flag, sizeof(int), cudaHostAllocMapped)) return error;
  released = static_cast<int*>(flag);
  *released = 0;
  spin<<<1, 1, 0, static_cast<cudaStream_t>(stream)>>>(released);
  return cudaGetLastError();
}

extern "C" void releaseStream() { *released = 1; }
