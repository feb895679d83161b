#include "work_mark.h"

#include <map>
#include <mutex>
#include <thread>

#include "symbol.h"

namespace teardown {
namespace {

// A sleep costs more than a small collective takes, so a wait begins by spinning.
constexpr auto kSpin = std::chrono::microseconds(200);
constexpr auto kLongestSleep = std::chrono::milliseconds(1);
constexpr unsigned kDisableTiming = 2;
constexpr int kRelaxedCapture = 2;

struct Driver {
  void* library;
  int (*getCount)(int*) = Symbol(library, "cuDeviceGetCount");
  int (*getState)(int, unsigned*, int*) = Symbol(library, "cuDevicePrimaryCtxGetState");
  int (*retain)(void**, int) = Symbol(library, "cuDevicePrimaryCtxRetain");
  int (*getCurrent)(void**) = Symbol(library, "cuCtxGetCurrent");
  int (*setCurrent)(void*) = Symbol(library, "cuCtxSetCurrent");
  int (*createEvent)(void**, unsigned) = Symbol(library, "cuEventCreate");
  int (*recordEvent)(void*, void*) = Symbol(library, "cuCtxRecordEvent");
  int (*queryEvent)(void*) = Symbol(library, "cuEventQuery");
  int (*exchangeMode)(int*) = Symbol(library, "cuThreadExchangeStreamCaptureMode");

  // Guards the two below. The contexts stay retained, which keeps their spare events valid.
  std::mutex mutex{};
  std::map<int, void*> contexts{};
  std::map<int, std::vector<void*>> spares{};

  // Gives the device's context, and an event that belongs to it.
  int prepare(int device, void** context, void** event) {
    std::unique_lock lock(mutex);
    *context = contexts[device];
    if (auto& spare = spares[device]; !spare.empty()) {
      *event = spare.back();
      spare.pop_back();
      return 0;
    }
    lock.unlock();
    if (int error = *context ? 0 : retain(context, device)) return error;
    lock.lock();
    contexts[device] = *context;
    lock.unlock();
    void* previous = nullptr;
    getCurrent(&previous);
    int error = setCurrent(*context);
    if (!error) error = createEvent(event, kDisableTiming);
    setCurrent(previous);
    return error;
  }
};

Driver* driver() {
  static Driver* instance = []() -> Driver* {
    void* library = dlopen("libcuda.so.1", RTLD_NOW);
    return library && dlsym(library, "cuCtxRecordEvent") ? new Driver{library} : nullptr;
  }();
  return instance;
}

}  // namespace

bool WorkMark::isSupported() { return driver() != nullptr; }

bool WorkMark::anyIsCapturing(const std::vector<uintptr_t>& streams) {
  if (streams.empty()) return false;
  static const auto isCapturing =
      findLoaded<int (*)(uintptr_t, int*)>("libcuda.so.1", "cuStreamIsCapturing");
  for (uintptr_t stream : streams) {
    int capturing = 0;
    if (isCapturing && isCapturing(stream, &capturing) == 0 && capturing) return true;
  }
  return false;
}

std::unique_ptr<WorkMark> WorkMark::record(const std::vector<uintptr_t>& streams) {
  Driver* api = driver();
  if (!api) return nullptr;
  std::unique_ptr<WorkMark> mark(new WorkMark);
  int count = 0;
  api->getCount(&count);  // It fails if the driver has not started, and then there is no work.
  for (int device = 0; device < count && !mark->error_; ++device) {
    unsigned flags = 0;
    int active = 0;
    if (api->getState(device, &flags, &active) != 0 || !active) continue;
    void *context = nullptr, *event = nullptr;
    if ((mark->error_ = api->prepare(device, &context, &event))) break;
    mark->events_.emplace_back(device, event);
    if (anyIsCapturing(streams)) return nullptr;  // Last, to leave a capture no time to begin.
    mark->error_ = api->recordEvent(context, event);
  }
  return mark;
}

WorkMark::~WorkMark() {
  std::lock_guard lock(driver()->mutex);
  for (auto [device, event] : events_) driver()->spares[device].push_back(event);
}

int WorkMark::query() const {
  if (error_) return error_;
  int mode = kRelaxedCapture;  // In CUDA's default mode a query spoils another thread's capture.
  driver()->exchangeMode(&mode);
  int state = 0;
  for (auto [device, event] : events_) {
    if (!state) state = driver()->queryEvent(event);
  }
  driver()->exchangeMode(&mode);
  return state;
}

int WorkMark::wait(Deadline deadline) {
  for (;;) {
    int state = query();
    auto now = Clock::now();
    if (state != kNotReady || now >= deadline) return state;
    if (now - began_ < kSpin) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::min<Clock::duration>((now - began_) / 16, kLongestSleep));
    }
  }
}

}  // namespace teardown
