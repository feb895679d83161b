// How an entry point is defined. The statements may return an error; otherwise it succeeds.
#pragma once

#include "faults.h"
#include "machine.h"

// An entry point that needs no context, and so still works after a sticky error.
#define HOST_ENTRY(signature, ...)      \
  extern "C" int signature {            \
    simulator::waitIfBlocked(__func__); \
    __VA_ARGS__;                        \
    return simulator::kOk;              \
  }

// An entry point that returns the sticky error of the current device, also one that arises while
// it waits.
#define DEVICE_ENTRY(signature, ...)                                                  \
  extern "C" int signature {                                                          \
    simulator::waitIfBlocked(__func__);                                               \
    if (int error = simulator::stickyError(simulator::currentDevice())) return error; \
    __VA_ARGS__;                                                                      \
    return simulator::stickyError(simulator::currentDevice());                        \
  }

// The start of both cudaLaunchConfig_t and CUlaunchConfig.
struct LaunchConfig {
  unsigned shape[8];
  void* stream;
};
