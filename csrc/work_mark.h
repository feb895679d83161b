// Tells when the work that has been enqueued so far is done, without a thread that waits for it.
#pragma once

#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "deadline.h"

namespace teardown {

// An event after all the work of every device that the process uses. For one thread at a time.
class WorkMark {
 public:
  static constexpr int kNotReady = 600;

  // Null on ROCm, and on a driver before CUDA 12.5. Like a device synchronize, the event would
  // spoil any graph capture on the device. So it is also null if one of `streams` is capturing.
  static std::unique_ptr<WorkMark> record(const std::vector<uintptr_t>& streams);
  static bool isSupported();
  static bool anyIsCapturing(const std::vector<uintptr_t>& streams);
  WorkMark(const WorkMark&) = delete;
  ~WorkMark();

  // Returns 0 once the work is done, kNotReady at the deadline, or the driver's error.
  int wait(Deadline deadline);

 private:
  WorkMark() = default;
  int query() const;

  std::vector<std::pair<int, void*>> events_;  // With the device of each.
  int error_ = 0;
  Clock::time_point began_ = Clock::now();
};

}  // namespace teardown
