#include "doorbell.h"

#include <sys/timerfd.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>

namespace teardown {
namespace {

constexpr long kBillion = 1'000'000'000;

// The interval's seconds name the process, and its nanoseconds the doorbell.
timespec signatureOf(const Doorbell* bell) {
  return {kBillion + getpid(), static_cast<long>(reinterpret_cast<uintptr_t>(bell) % kBillion)};
}

bool isSignedWith(int descriptor, timespec signature) {
  itimerspec setting{};
  return descriptor >= 0 && timerfd_gettime(descriptor, &setting) == 0 &&
         setting.it_interval.tv_sec == signature.tv_sec &&
         setting.it_interval.tv_nsec == signature.tv_nsec;
}

}  // namespace

bool Doorbell::open() {
  if (descriptor() >= 0) return true;
  int made = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK);
  if (made < 0) return false;
  set(made, 0);
  if (!isSignedWith(made, signatureOf(this))) {  // A kernel may drop a disarmed timer's interval.
    close(made);
    errno = ENOTSUP;
    return false;
  }
  descriptor_ = made;
  return true;
}

int Doorbell::descriptor() const {
  int number = descriptor_;
  return isSignedWith(number, signatureOf(this)) ? number : -1;
}

void Doorbell::ring() const { set(descriptor(), 1); }

void Doorbell::silence() const { set(descriptor(), 0); }

// Any setting clears the expirations so far, and one of 0 ns disarms the timer.
void Doorbell::set(int descriptor, long nanoseconds) const {
  itimerspec setting{signatureOf(this), {0, nanoseconds}};
  if (descriptor >= 0) timerfd_settime(descriptor, 0, &setting, nullptr);
}

}  // namespace teardown
