// Time: absolute deadlines inside, seconds at the edge.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>

namespace teardown {

// The time for which this process has been running. It stands still while the process is stopped,
// provided that somebody calls keepTime(). A signal handler may read it.
struct Clock {
  using duration = std::chrono::steady_clock::duration;
  using rep = duration::rep;
  using period = duration::period;
  using time_point = std::chrono::time_point<Clock>;
  static constexpr bool is_steady = true;

  static time_point now() {
    duration limit = ceiling, lost = stopped;  // In the opposite order to the writer's.
    return time_point(std::min(std::chrono::steady_clock::now().time_since_epoch() - lost, limit));
  }

  // Only a running process raises the ceiling, so a stop never shows, even before the next tick.
  static inline std::atomic<duration> ceiling{duration::max()}, stopped{duration::zero()};
};

using Deadline = Clock::time_point;

inline Deadline deadlineAfter(double seconds) {
  constexpr double kLongest = 1e9;  // Keeps the sum inside the clock's range.
  std::chrono::duration<double> span(std::clamp(seconds, 0.0, kLongest));
  return Clock::now() + std::chrono::duration_cast<Clock::duration>(span);
}

inline double secondsBetween(Clock::time_point from, Clock::time_point to) {
  return std::chrono::duration<double>(to - from).count();
}

// Spaces out polls: a short wait is noticed at once, and a long one costs almost no CPU.
class Backoff {
 public:
  Deadline next() const {
    auto now = Clock::now();
    return now + std::clamp<Clock::duration>((now - start_) / 8, std::chrono::microseconds(100),
                                             std::chrono::milliseconds(50));
  }

 private:
  Clock::time_point start_ = Clock::now();
};

}  // namespace teardown
