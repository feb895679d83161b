#include "running_time.h"

#include <pthread.h>

#include <system_error>
#include <thread>

#include "deadline.h"
#include "signal_mask.h"

namespace teardown {
namespace {

constexpr auto kTick = std::chrono::milliseconds(250);
constexpr auto kLongestGap = std::chrono::seconds(1);  // What a stop can cost a deadline.
constexpr int kIdleTicks = 12;

std::atomic<bool> ticking{false};
std::atomic<int> idleTicks{0};

void tick() {
  auto real = std::chrono::steady_clock::now().time_since_epoch();
  auto running = std::min(real - Clock::stopped.load(), Clock::ceiling.load());
  Clock::stopped = real - running;
  Clock::ceiling = running + kLongestGap;
}

void stopTicking() {
  Clock::ceiling = Clock::duration::max();
  ticking = false;
}

void run() {
  pthread_setname_np(pthread_self(), "nccl-clock");
  while (++idleTicks < kIdleTicks) {
    std::this_thread::sleep_for(kTick);
    tick();
  }
  stopTicking();
}

}  // namespace

void keepTime() {
  idleTicks = 0;
  if (ticking || ticking.exchange(true)) return;
  [[maybe_unused]] static int once = pthread_atfork(nullptr, nullptr, stopTicking);
  tick();
  try {
    SignalsBlocked blocked;
    std::thread(run).detach();
  } catch (const std::system_error&) {
    stopTicking();
  }
}

}  // namespace teardown
