#include "flight_records.h"

#include <pthread.h>

#include <atomic>
#include <mutex>
#include <thread>

#include "deadline.h"
#include "signal_mask.h"
#include "symbol.h"

namespace teardown {
namespace {

constexpr auto kTick = std::chrono::milliseconds(500);
constexpr auto kLongestRead = std::chrono::milliseconds(200);
constexpr int kRelaxedCapture = 2;
constexpr const char* kTakesString = "RKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE";

// The first fields of c10d::FlightRecorder.
struct RecorderHead {
  bool enabled;
  bool capturesStacks;
  std::mutex mutex;
  void* entries[3];
  size_t capacity;
  size_t next;
  size_t count;
};

struct State {
  std::mutex settings;
  Recorders recorders;
  bool running = false;
  std::timed_mutex reading;  // A fork or an exit must not meet a read, which holds torch's lock.
  std::atomic<bool> stopped{false};
  std::atomic<Deadline> nccl{Clock::now()}, gloo{Clock::now()}, idle{Clock::now()};

  Recorders current() {
    std::lock_guard lock(settings);
    return recorders;
  }
};

// Never freed, since the thread may run while the process exits.
State* state = new State;

std::string dump(const Recorders& recorders, int recorder, bool entries) try {
  if (!_GLIBCXX_USE_CXX11_ABI || (recorder > 0 && recorders.gpu.empty())) return "";
  if (recorder == 1) return flightRecords(recorders.gpu, entries, false).value_or("");
  static const std::string kBackends[kRecorders] = {"gloo", "", "nccl2", "nccl"};
  if (auto named = namedRecords(recorders.cpu, kBackends[recorder], entries, false)) return *named;
  auto ofGloo = findLoaded<std::string (*)(bool, bool)>(recorders.cpu,
                                                        "_ZN4c10d18dump_fr_trace_jsonB5cxx11Ebb");
  return ofGloo && recorder == 0 ? ofGloo(entries, false) : "";
} catch (const std::exception&) {
  return "";
}

// The value of `key` for each group, one after the other.
std::string countsIn(const std::string& json, const std::string& key) {
  std::string counts;
  for (size_t at = json.find(key); at != std::string::npos; at = json.find(key, at + 1)) {
    size_t value = at + key.size();
    counts += json.substr(value, json.find_first_of(",}", value) - value);
  }
  return counts;
}

void readCounts(State* own) {
  pthread_setname_np(pthread_self(), "nccl-counts");
  std::string before[2];
  for (;; std::this_thread::sleep_for(kTick)) {
    std::lock_guard lock(own->reading);
    if (own->stopped) return;
    std::string finished[2], enqueued[2];
    Recorders recorders = own->current();
    for (int recorder = 0; recorder < kRecorders; ++recorder) {
      std::string json = dump(recorders, recorder, false);
      finished[recorder > 0] += countsIn(json, "\"last_completed_collective\"");
      enqueued[recorder > 0] += countsIn(json, "\"last_enqueued_collective\"");
    }
    if (finished[0] != before[0]) own->gloo = Clock::now();
    if (finished[1] != before[1]) own->nccl = Clock::now();
    if (finished[1] != before[1] || finished[1] == enqueued[1]) own->idle = Clock::now();
    std::swap(before, finished);
  }
}

// In CUDA's default mode a query would spoil a capture, and with no context it would make one.
void bindForReading(const std::string& gpu) {
  const std::string driver = "libcuda.so.1";
  auto isActive = findLoaded<int (*)(int, unsigned*, int*)>(driver, "cuDevicePrimaryCtxGetState");
  auto retain = findLoaded<int (*)(void**, int)>(driver, "cuDevicePrimaryCtxRetain");
  auto setCurrent = findLoaded<int (*)(void*)>(driver, "cuCtxSetCurrent");
  unsigned flags = 0;
  void* context = nullptr;
  for (int device = 0, active = 0; isActive && isActive(device, &flags, &active) == 0; ++device) {
    if (active && retain(&context, device) == 0 && setCurrent(context) == 0) break;
  }
  auto exchange = context ? findLoaded<int (*)(int*)>(driver, "cuThreadExchangeStreamCaptureMode")
                          : findLoaded<int (*)(int*)>(gpu, "hipThreadExchangeStreamCaptureMode");
  if (int mode = kRelaxedCapture; exchange) exchange(&mode);
}

}  // namespace

std::optional<std::string> flightRecords(const std::string& library, bool entries,
                                         bool onlyActive) {
  // The name says that the string is the C++11 kind, which is the one that this module uses.
  auto dump =
      findLoaded<std::string (*)(bool, bool)>(library, "_ZN4c10d20dump_nccl_trace_jsonB5cxx11Ebb");
  if (!dump || !_GLIBCXX_USE_CXX11_ABI) return std::nullopt;
  return dump(entries, onlyActive);
}

std::optional<std::string> namedRecords(const std::string& cpuLibrary, const std::string& backend,
                                        bool entries, bool onlyActive) {
  auto dump = findLoaded<std::string (*)(bool, bool, const std::string&)>(
      cpuLibrary, std::string("_ZN4c10d18dump_fr_trace_jsonEbb") + kTakesString);
  if (!dump || !_GLIBCXX_USE_CXX11_ABI) return std::nullopt;
  return dump(entries, onlyActive, backend);
}

uintptr_t entryCounter(const std::string& cpuLibrary, const std::string& backend) {
  auto find = findLoaded<const RecorderHead* (*)(const std::string&)>(
      cpuLibrary, std::string("_ZN4c10d17getFlightRecorderE") + kTakesString);
  if (!find || !_GLIBCXX_USE_CXX11_ABI) return 0;
  const RecorderHead* head = find(backend);
  bool isPlausible = head->enabled && head->capacity > 0 && head->count > 0 &&
                     head->next == head->count % head->capacity;
  return isPlausible ? reinterpret_cast<uintptr_t>(&head->count) : 0;
}

std::string allRecords(int recorder) {
  Recorders recorders = state->current();
  if (recorders.cpu.empty() || recorder < 0 || recorder >= kRecorders) return "";
  if (!recorders.gpu.empty()) bindForReading(recorders.gpu);
  return dump(recorders, recorder, true);
}

Stillness stillness(const std::optional<Recorders>& recorders) {
  static thread_local bool heldForFork = false;
  [[maybe_unused]] static int once =
      pthread_atfork([] { heldForFork = state->reading.try_lock_for(kLongestRead); },
                     [] {
                       if (heldForFork) state->reading.unlock();
                     },
                     [] { state = new State; });
  std::lock_guard lock(state->settings);
  if (recorders) state->recorders = *recorders;
  if (recorders && !state->running) {
    SignalsBlocked blocked;
    state->nccl = state->gloo = Clock::now();
    state->idle = Clock::now();
    std::thread(readCounts, state).detach();
    state->running = true;
  }
  auto since = [](Deadline moment) { return secondsBetween(moment, Clock::now()); };
  bool isCounting = state->running && !state->stopped;
  return {since(state->nccl), since(state->gloo), isCounting ? since(state->idle) : 0};
}

void stopReadingCounts() {
  state->stopped = true;
  if (state->reading.try_lock_for(kLongestRead)) state->reading.unlock();
}

}  // namespace teardown
