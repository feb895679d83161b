// The few questions that must reach torch's NCCL backends without the GIL. libtorch is not linked:
// its functions are found by their exported names, and whatever is missing reads as "unknown".
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace teardown {

// Borrows a C++ backend of torch's, which its maker keeps alive. Any thread may call.
class TorchBackend {
 public:
  // Empty unless `object` is exactly one of the two backend classes of the loaded `library`.
  static std::optional<TorchBackend> of(const std::string& library, void* object);

  // What torch's watchdog has recorded: 0 for nothing, 1 for a timeout, and more for an error.
  int error() const { return getError_(object_); }
  // Whether the classic backend's communicator on this thread's device has been aborted. Blocks
  // while an abort of it is under way.
  bool wasAborted() const;
  // Its communicator for collectives on this thread's device, or null. It stays torch's. Blocks as
  // wasAborted() does.
  void* communicator() const;
  // A count that the classic backend's watchdog raises at each look. Empty where it cannot be read.
  std::optional<uint64_t> heartbeat() const;
  // Makes ProcessGroupNCCL2 note the work that has finished, as its watchdog does once a second.
  // It queries CUDA events, so it can block for ever, and throws after a device error.
  void noteFinishedWork() const {
    if (checkWorkQueue_) checkWorkQueue_(object_);
  }
  // The addresses of the classic backend's counts of collectives, and of sends and receives. Empty
  // where they cannot be found. Only for the versions of torch whose source is known.
  std::vector<uintptr_t> counters() const;

 private:
  void* object_ = nullptr;
  int (*getError_)(void*) = nullptr;
  long (*getCommPtr_)(void*) = nullptr;
  uint64_t (*getHeartbeat_)(void*) = nullptr;
  uint64_t (*getSequenceNumber_)(void*) = nullptr;
  void (*checkWorkQueue_)(void*) = nullptr;
};

bool heartbeatsCanBeRead(const std::string& library);

// `key` as the c10d::PrefixStore at `store` hands it on. Empty where that cannot be asked.
std::optional<std::string> prefixedKey(const std::string& library, void* store,
                                       const std::string& key);

}  // namespace teardown
