// What stands in for NCCL's kernels.
#pragma once

namespace simulator {

// Queues the operations that the kernel's communicator has noted. Other kernels do nothing,
// but for those in torch_kernels.h.
void launchKernel(const void* kernel, void** parameters, void* stream);

}  // namespace simulator
