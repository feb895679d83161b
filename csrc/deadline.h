// Time: absolute deadlines inside, seconds at the edge.
#pragma once

#include <algorithm>
#include <chrono>

namespace teardown {

using Clock = std::chrono::steady_clock;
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
