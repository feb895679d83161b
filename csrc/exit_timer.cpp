#include "exit_timer.h"

#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <system_error>
#include <thread>
#include <utility>

#include "deadline.h"
#include "running_time.h"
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
std::atomic<pid_t> signalOwner{0};

struct Signal {
  std::atomic<Deadline> cameAt{kNever};
  std::atomic<double> limit{0};
  std::atomic<bool> killsChildren{false};
  std::atomic<bool> acknowledged{false};
  std::atomic<void (*)(int)> handler{nullptr};
};
Signal signals[NSIG];

[[noreturn]] void exitWith(int code) {
  if (code < 0) {
    sigset_t fatal;
    sigemptyset(&fatal);
    sigaddset(&fatal, -code);
    std::signal(-code, SIG_DFL);
    pthread_sigmask(SIG_UNBLOCK, &fatal, nullptr);
    raise(-code);  // This returns in a container's first process.
  }
  _exit(code < 0 ? 128 - code : code);
}

}  // namespace

// Flushing takes locks and can block on a full pipe, so it gets a thread and a limit.
void endProcess(int code, const char* why) {
  if (code == 0) code = failureCode;
  try {
    std::thread([=] {
      const char* rank = getenv("RANK");
      int shown = code < 0 ? 128 - code : code;
      if (why && rank) {
        dprintf(STDERR_FILENO, "nccl-teardown [rank %d]: %s; exiting with code %d\n", atoi(rank),
                why, shown);
      } else if (why) {
        dprintf(STDERR_FILENO, "nccl-teardown: %s; exiting with code %d\n", why, shown);
      }
      fflush(nullptr);
      exitWith(code);
    }).detach();
    std::this_thread::sleep_for(kFlushLimit);
  } catch (const std::system_error&) {
    // No thread to spare: leave without the flush.
  }
  exitWith(code);
}

namespace {

const char* nameOf(int number) {
  constexpr std::pair<int, const char*> kNames[] = {
      {SIGTERM, "SIGTERM"}, {SIGHUP, "SIGHUP"},   {SIGINT, "SIGINT"},   {SIGQUIT, "SIGQUIT"},
      {SIGUSR1, "SIGUSR1"}, {SIGUSR2, "SIGUSR2"}, {SIGALRM, "SIGALRM"}, {SIGXCPU, "SIGXCPU"}};
  for (auto [known, name] : kNames) {
    if (known == number) return name;
  }
  return "a signal";
}

void watch() {
  pthread_setname_np(pthread_self(), "nccl-exit-timer");
  for (;; std::this_thread::sleep_for(kTick)) {
    if (deadline.load() != kNever) keepTime();
    if (Clock::now() >= deadline.load()) {
      endProcess(exitStatus >= 0 ? exitStatus : timerCode, "the process is stuck on its way out");
    }
    for (int number = 1; number < NSIG; ++number) {
      if (!signals[number].acknowledged && signalAge(number) >= signals[number].limit) {
        char why[64];  // endProcess does not return, so this outlives its thread's use of it.
        snprintf(why, sizeof why, "Python did not get to handle %s in time", nameOf(number));
        endProcess(-number, why);
      }
    }
  }
}

void start() {
  [[maybe_unused]] static int once = pthread_atfork(nullptr, nullptr, [] {
    running = false;
    deadline = kNever;
    failureCode = 0;
    for (int number = 1; number < NSIG; ++number) forgetSignal(number);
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
        if (exitStatus == 0 && failureCode != 0) endProcess(failureCode, nullptr);
      },
      nullptr);
}

void noteSignal(int number) {
  Signal& watched = signals[number];
  // Python forgets a signal that reaches the child of a fork before its fork hooks have run.
  if (watched.killsChildren && getpid() != signalOwner) {
    std::signal(number, SIG_DFL);
    raise(number);
    return;
  }
  Deadline never = kNever;
  watched.cameAt.compare_exchange_strong(never, Clock::now());
  watched.handler.load()(number);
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

void exit1OnSigterm() {
  struct sigaction action{};
  sigaction(SIGTERM, nullptr, &action);
  if (action.sa_handler == SIG_DFL) std::signal(SIGTERM, [](int) { _exit(1); });
}

bool hasHandler(int number) {
  struct sigaction action{};
  sigaction(number, nullptr, &action);
  return action.sa_handler != SIG_DFL && action.sa_handler != SIG_IGN;
}

void limitSignal(int number, double seconds, bool killsChildren) {
  signals[number].limit = seconds;
  signals[number].killsChildren = killsChildren;
  signalOwner = getpid();
}

void watchSignal(int number) {
  struct sigaction action{};
  sigaction(number, nullptr, &action);
  auto handler = action.sa_handler;
  if (action.sa_flags & SA_SIGINFO) return;
  if (handler == SIG_DFL || handler == SIG_IGN || handler == noteSignal) return;
  start();
  signals[number].handler = handler;
  action.sa_handler = noteSignal;
  sigaction(number, &action, nullptr);
}

void obeyOnly(int owner, int number) {
  static std::atomic<pid_t> obeyed;
  obeyed = owner;
  struct sigaction action{};
  action.sa_flags = SA_SIGINFO | SA_RESTART;
  action.sa_sigaction = [](int, siginfo_t* info, void*) {
    if (info->si_pid == obeyed) _exit(0);
  };
  sigaction(number, &action, nullptr);
}

double signalAge(int number) {
  Deadline at = signals[number].cameAt;
  return at == kNever ? -1 : secondsBetween(at, Clock::now());
}

int fatalSignal() {
  for (int number = 1; number < NSIG; ++number) {
    if (signals[number].killsChildren && signalAge(number) >= 0) return number;
  }
  return 0;
}

void acknowledgeSignal(int number) { signals[number].acknowledged = true; }

void forgetSignal(int number) {
  signals[number].cameAt = kNever;
  signals[number].acknowledged = false;
}

}  // namespace teardown
