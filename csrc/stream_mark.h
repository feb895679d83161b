// Tells whether the work on one stream has finished, and never waits for it.
#pragma once

#include <memory>

#include "deadline.h"
#include "nccl_api.h"

namespace teardown {

// An event behind the work that a stream had when the mark was made. Any thread may call. Nothing
// here spoils a graph capture, or changes the thread's device. A device error throws
// std::runtime_error.
class StreamMark {
 public:
  // Null if the stream is idle, or is being captured.
  static std::unique_ptr<StreamMark> record(const NcclApi& api, int device, void* stream);
  StreamMark(const StreamMark&) = delete;
  ~StreamMark();

  bool isDone() const;
  double seconds() const { return secondsBetween(began_, Clock::now()); }

 private:
  struct Calls;
  class Scope;
  StreamMark(const Calls& calls, int device) : calls_(calls), device_(device) {}

  const Calls& calls_;
  const int device_;
  void* event_ = nullptr;
  const Clock::time_point began_ = Clock::now();
};

}  // namespace teardown
