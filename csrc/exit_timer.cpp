#include "exit_timer.h"

#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <system_error>
#include <thread>

#include "deadline.h"
#include "signal_mask.h"

namespace teardown {
namespace {

constexpr auto kTick = std::chrono::milliseconds(100);
constexpr auto kFlushLimit = std::chrono::milliseconds(300);
constexpr Deadline kNever = Deadline::max();

// Atomics only: a signal handler and an exit handler use these.
std::atomic<bool> running{false};
std::atomic<Deadline> deadline{kNever};
std::atomic<int> timerCode{0};
std::atomic<int> failureCode{0};
std::atomic<int> exitStatus{-1};
std::atomic<Deadline> sigtermAt{kNever};
std::atomic<double> sigtermLimit{0};
std::atomic<bool> sigtermKills{false};
std::atomic<pid_t> sigtermOwner{0};
std::atomic<bool> sigtermAcknowledged{false};
std::atomic<void (*)(int)> sigtermHandler{nullptr};

// Flushing takes locks and can block on a full pipe, so it gets a thread and a limit.
[[noreturn]] void end(int code, const char* why) {
  if (code == 0) code = failureCode;
  try {
    std::thread([=] {
      if (why) dprintf(STDERR_FILENO, "nccl-teardown: %s; exiting with code %d\n", why, code);
      fflush(nullptr);
      _exit(code);
    }).detach();
    std::this_thread::sleep_for(kFlushLimit);
  } catch (const std::system_error&) {
    // No thread to spare: leave without the flush.
  }
  _exit(code);
}

void watch() {
  pthread_setname_np(pthread_self(), "nccl-exit-timer");
  for (;; std::this_thread::sleep_for(kTick)) {
    if (Clock::now() >= deadline.load()) {
      end(exitStatus >= 0 ? exitStatus : timerCode, "the process is stuck on its way out");
    }
    if (!sigtermAcknowledged && sigtermAge() >= sigtermLimit) {
      end(128 + SIGTERM, "Python did not get to handle SIGTERM in time");
    }
  }
}

void start() {
  [[maybe_unused]] static int once = pthread_atfork(nullptr, nullptr, [] {
    running = false;
    deadline = kNever;
    failureCode = 0;
    forgetSigterm();
  });
  SignalsBlocked blocked;
  if (!running.exchange(true)) std::thread(watch).detach();
}

// Python's atexit cannot see the exit status, but this can. Handlers run last in, first out, so
// each registration puts ours ahead of those of NCCL and CUDA, which can hang.
void learnExitStatus() {
  on_exit(
      [](int status, void*) {
        exitStatus = status & 0xff;
        if (exitStatus == 0 && failureCode != 0) end(failureCode, nullptr);
      },
      nullptr);
}

void noteSigterm(int signal) {
  // Python forgets a signal that reaches the child of a fork before its fork hooks have run.
  if (sigtermKills && getpid() != sigtermOwner) {
    std::signal(signal, SIG_DFL);
    raise(signal);
    return;
  }
  Deadline never = kNever;
  sigtermAt.compare_exchange_strong(never, Clock::now());
  sigtermHandler.load()(signal);
}

}  // namespace

void armExitTimer(double seconds, int code) {
  start();
  learnExitStatus();
  timerCode = code;
  deadline = std::min(deadline.load(), deadlineAfter(seconds));
}

void postponeExitTimer(double seconds) {
  deadline = std::max(deadline.load(), deadlineAfter(seconds));
}

void failExit(int code) {
  start();
  learnExitStatus();
  failureCode = code;
}

void watchSigterm(double seconds, bool killsChildren) {
  struct sigaction action{};
  sigaction(SIGTERM, nullptr, &action);
  sigtermLimit = seconds;
  sigtermKills = killsChildren;
  sigtermOwner = getpid();
  auto handler = action.sa_handler;
  if (action.sa_flags & SA_SIGINFO) return;
  if (handler == SIG_DFL || handler == SIG_IGN || handler == noteSigterm) return;
  start();
  sigtermHandler = handler;
  action.sa_handler = noteSigterm;
  sigaction(SIGTERM, &action, nullptr);
}

double sigtermAge() {
  Deadline at = sigtermAt;
  return at == kNever ? -1 : secondsBetween(at, Clock::now());
}

void acknowledgeSigterm() { sigtermAcknowledged = true; }

void forgetSigterm() {
  sigtermAt = kNever;
  sigtermAcknowledged = false;
}

}  // namespace teardown
