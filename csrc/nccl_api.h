// The seam that every NCCL call goes through.
#pragma once

#include <climits>
#include <cstddef>
#include <string>

#include "device_api.h"

namespace teardown {

using Handle = void*;

// The ncclResult_t values that steer a teardown. Any other value is an error.
constexpr int kSuccess = 0;
constexpr int kCudaError = 1;
constexpr int kInvalidArgument = 4;
constexpr int kRemoteError = 6;
constexpr int kInProgress = 7;

inline bool isError(int result) { return result != kSuccess && result != kInProgress; }

struct UniqueId {
  char bytes[128];
};

// The oldest ncclConfig_t. Later versions fill in their defaults for what it lacks.
struct Config {
  size_t size = sizeof(Config);
  unsigned magic = 0xcafebeef;
  unsigned version = 21400;
  int blocking = 0;
  int unset = INT_MIN;
};

// One loaded copy of NCCL or RCCL. Immutable and never freed, so an abandoned worker can keep it.
struct NcclApi {
  // Binds to the library at `path`, which the process must have loaded already.
  // Throws std::runtime_error that names the cause. Callers take turns.
  static const NcclApi& bind(const std::string& path);

  // ncclCommGetAsyncError's return value or, if that is success, its output.
  int poll(Handle handle) const {
    int state = kSuccess;
    int result = commGetAsyncError(handle, &state);
    return result != kSuccess ? result : state;
  }
  // Inside a group, ncclCommAbort raises the flag and leaves the free to ncclGroupEnd.
  bool abortsInTwoPhases() const { return !rccl && version >= 22200; }
  // Before 2.19 only the thread that issued a non-blocking call can interrupt it.
  bool abortsFromAnyThread() const { return version >= 21900; }
  // Whether this error from ncclCommDestroy proves that nothing was freed. A CUDA error can come
  // after the free, and before 2.26 so can an error from the middle of it.
  bool destroyWasRefused(int error) const {
    if (error == kInvalidArgument || error == kRemoteError) return true;
    return error != kCudaError && !rccl && version >= 22600;
  }

  std::string path;
  int version = 0;
  bool rccl = false;
  const DeviceApi* device = nullptr;  // Null on a machine with no driver.

  int (*getUniqueId)(UniqueId*) = nullptr;
  int (*commInitRankConfig)(Handle*, int, UniqueId, int, Config*) = nullptr;
  int (*commCuDevice)(Handle, int*) = nullptr;
  int (*commUserRank)(Handle, int*) = nullptr;
  int (*commCount)(Handle, int*) = nullptr;
  int (*commGetAsyncError)(Handle, int*) = nullptr;
  int (*commFinalize)(Handle) = nullptr;
  int (*commDestroy)(Handle) = nullptr;
  int (*commAbort)(Handle) = nullptr;
  int (*commRevoke)(Handle, int) = nullptr;      // Null before 2.28.7.
  const char* (*getErrorString)(int) = nullptr;  // Both may be null.
  const char* (*getLastError)(Handle) = nullptr;
  int (*groupStart)() = nullptr;
  int (*groupEnd)() = nullptr;
};

// Whether the process runs on the simulated device.
bool simulated();

}  // namespace teardown
