#include "watchdog.h"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>
#include <thread>

#include "exit_timer.h"
#include "signal_mask.h"

namespace teardown {
namespace {

constexpr std::chrono::duration<double> kTick(0.25);

struct Watched {
  TorchBackend backend;
  std::string thread;
  double silence;
  uint64_t lastBeat = 0;
  int silentTicks = 0;

  void tick() {
    auto beat = backend.heartbeat();
    silentTicks = beat && silence > 0 && *beat == lastBeat ? silentTicks + 1 : 0;
    lastBeat = beat.value_or(0);
  }

  bool isSilent() const { return silentTicks * kTick.count() > std::max(silence, kTick.count()); }

  int error() const {
    if (int recorded = backend.error()) return recorded;
    return isSilent() ? 1 : 2 * (!thread.empty() && access(thread.c_str(), F_OK) != 0);
  }
};

struct State {
  std::mutex mutex;
  std::map<uintptr_t, Watched> watched;
  bool running = false;
  double patience = 0;
  std::atomic<int> broken{0};
  // Counted, not timed, so that a process that was stopped meanwhile draws no wrong conclusion.
  std::atomic<int> unfedTicks{0};
};

// Never freed, since the thread may run while the process exits.
State* state = new State;

void watch(State* own) {
  pthread_setname_np(pthread_self(), "nccl-watchdog");
  for (;; std::this_thread::sleep_for(kTick)) {
    std::lock_guard lock(own->mutex);
    for (auto& [id, watched] : own->watched) watched.tick();
    int error = 0;
    for (auto& [id, watched] : own->watched) error = error ? error : watched.error();
    own->broken = error;
    if (!own->broken) own->unfedTicks = 0;
    if (own->watched.empty()) {
      own->running = false;
      return;
    }
    if (own->broken && ++own->unfedTicks * kTick.count() > own->patience) {
      endProcess(1, "an NCCL operation has timed out or failed, and Python's threads cannot run");
    }
  }
}

}  // namespace

void watchBackend(uintptr_t id, const TorchBackend& backend, const std::string& thread,
                  double patience, double silence) {
  [[maybe_unused]] static int once = pthread_atfork(nullptr, nullptr, [] { state = new State; });
  std::lock_guard lock(state->mutex);
  if (!state->running) {
    SignalsBlocked blocked;
    std::thread(watch, state).detach();
    state->running = true;
  }
  state->patience = patience;
  state->watched.insert_or_assign(id, Watched{backend, thread, silence});
}

void unwatchBackend(uintptr_t id) {
  std::lock_guard lock(state->mutex);
  state->watched.erase(id);
}

bool watchdogIsSilent(uintptr_t id) {
  std::lock_guard lock(state->mutex);
  auto found = state->watched.find(id);
  return found != state->watched.end() && found->second.isSilent();
}

int backendError() { return state->broken; }

bool feedWatchdog() {
  state->unfedTicks = 0;
  return state->broken;
}

}  // namespace teardown
