// A descriptor that ends every poll() that includes it, and can tell that it is still itself.
//
// A program may close all its descriptors, and the kernel then hands the same number out again. An
// eventfd could not be told from the program's own, and has to be written and read. So this is a
// timerfd: ringing makes it expire at once, and silencing disarms it. Both calls fail on any other
// kind of file. Its interval, of some thirty years, is a signature that tells it from other timers.
#pragma once

#include <atomic>

namespace teardown {

// Any thread may call descriptor(). Callers of the rest take turns. No method blocks. The
// descriptor is never read, written or closed.
class Doorbell {
 public:
  // Makes a silent descriptor, unless it still has one. False, with errno, if it cannot.
  bool open();
  // -1 if it has none, if the program has closed it, or if it was inherited across a fork.
  int descriptor() const;
  // The descriptor is readable from ring() until silence().
  void ring() const;
  void silence() const;

 private:
  void set(int descriptor, long nanoseconds) const;

  std::atomic<int> descriptor_{-1};
};

}  // namespace teardown
