// The two kernels of torch that are carried out, because its control flow depends on them.
#pragma once

#include "machine.h"

namespace simulator {

// The work of a launch that fills a small contiguous tensor, or multiplies two of 32-bit integers,
// as the stages of torch.distributed.pipelining do to vote. Empty for every other launch.
Work torchKernel(const void* kernel, void** parameters);

}  // namespace simulator
