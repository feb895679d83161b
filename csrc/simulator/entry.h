// Shorthand for the many entry points that have little to do.
#pragma once

#include "machine.h"

// Defines an entry point that runs the given statements and succeeds.
#define SUCCEEDS(signature, ...) \
  extern "C" int signature {     \
    __VA_ARGS__;                 \
    return simulator::kOk;       \
  }

// The start of both cudaLaunchConfig_t and CUlaunchConfig.
struct LaunchConfig {
  unsigned shape[8];
  void* stream;
};
