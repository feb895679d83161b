#include "thread_sample.h"

#include <Python.h>
#include <dlfcn.h>
#include <execinfo.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <fstream>
#include <map>
#include <thread>

#include "deadline.h"

namespace teardown {
namespace {

constexpr int kDepth = 24;
constexpr double kPatience = 0.25;

// One sample at a time. These hold a process id, so the child of a fork starts afresh.
std::atomic<pid_t> sampler{0};
std::atomic<int> asked{0}, depth{-1}, tracebackFile{-1};
void* frames[kDepth];
const auto dumpTraceback =
    reinterpret_cast<void (*)(int, PyThreadState*)>(dlsym(RTLD_DEFAULT, "_Py_DumpTraceback"));

void onUrgentSignal(int, siginfo_t*, void*) {
  int saved = errno, self = static_cast<int>(syscall(SYS_gettid));
  if (asked.compare_exchange_strong(self, 0)) {
    PyThreadState* python = tracebackFile >= 0 ? PyGILState_GetThisThreadState() : nullptr;
    if (python && dumpTraceback) dumpTraceback(tracebackFile, python);
    depth = backtrace(frames, kDepth);
  }
  errno = saved;
}

bool canTakeSignal(int thread) {
  std::string call;
  std::ifstream("/proc/self/task/" + std::to_string(thread) + "/syscall") >> call;
  return call == "running" || call == "-1" || call == std::to_string(SYS_futex) ||
         call == std::to_string(SYS_sched_yield);
}

// Remembered, since dladdr reads through all of libtorch's symbols.
std::pair<std::string, std::string> describe(void* address) {
  static auto* known = new std::map<void*, std::pair<std::string, std::string>>;
  if (known->size() > 4096) known->clear();
  auto [entry, isNew] = known->try_emplace(address);
  if (Dl_info info{}; isNew && dladdr(address, &info)) {
    entry->second = {basename(info.dli_fname), info.dli_sname ? info.dli_sname : ""};
  }
  return entry->second;
}

bool urgentSignalIsFree() {
  struct sigaction action{};
  sigaction(SIGURG, nullptr, &action);
  return action.sa_sigaction == onUrgentSignal || action.sa_handler == SIG_DFL;
}

// Gives SIGURG our handler, if it is ours or nobody's.
bool claimUrgentSignal() {
  if (!urgentSignalIsFree()) return false;
  void* first = nullptr;
  backtrace(&first, 1);  // The first call loads the unwinder, which a handler must not.
  struct sigaction action{};
  action.sa_sigaction = onUrgentSignal;
  action.sa_flags = SA_SIGINFO | SA_RESTART;
  return sigaction(SIGURG, &action, nullptr) == 0;
}

}  // namespace

std::vector<std::pair<std::string, std::string>> nativeStack(int thread, int traceback) {
  std::vector<std::pair<std::string, std::string>> stack;
  Deadline limit = deadlineAfter(kPatience);
  auto waitFor = [&](auto condition) {
    for (Backoff backoff; Clock::now() < limit; std::this_thread::sleep_until(backoff.next())) {
      if (condition()) return true;
    }
    return false;
  };
  if (!waitFor([] { return sampler.exchange(getpid()) != getpid(); })) return stack;
  if (canTakeSignal(thread) && claimUrgentSignal()) {
    depth = -1;
    tracebackFile = traceback;
    asked = thread;
    if (syscall(SYS_tgkill, getpid(), thread, SIGURG) == 0 && waitFor([] { return depth >= 0; })) {
      for (int index = 0; index < depth; ++index) stack.push_back(describe(frames[index]));
    }
    asked = 0;
  }
  sampler = 0;
  return stack;
}

uint64_t mainThreadSteps() {
  static std::atomic<uint64_t> steps{0};
  static std::atomic<bool> queued{false};
  auto step = [](void*) { return ++steps, queued = false, 0; };
  if (!queued.exchange(true) && Py_AddPendingCall(step, nullptr) != 0) step(nullptr);
  return steps;
}

}  // namespace teardown
