// Tells whether the work on one stream has finished, and never waits for it.
//
// Any thread may call. Nothing here changes the thread's device, or spoils a graph capture that has
// begun. A device error throws std::runtime_error.
#pragma once

#include <memory>

#include "deadline.h"
#include "nccl_api.h"

namespace teardown {

enum class StreamState { idle, busy, capturing };

StreamState stateOfStream(const NcclApi& api, int device, void* stream);

// An event behind the work that a stream had when the mark was made.
//
// Recording an event is a launch, which waits while the stream's launch queue is full. So a thread
// of its own does that, and the constructor gives it only a few milliseconds.
class StreamMark {
 public:
  StreamMark(const NcclApi& api, int device, void* stream);

  bool isDone() const;
  double seconds() const { return secondsBetween(began_, Clock::now()); }

 private:
  struct Event;

  const Clock::time_point began_ = Clock::now();
  const std::shared_ptr<Event> event_;  // Shared with that thread.
};

}  // namespace teardown
