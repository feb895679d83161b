#include "stream_mark.h"

#include <condition_variable>
#include <mutex>
#include <stdexcept>
#include <string>
#include <thread>

#include "signal_mask.h"
#include "symbol.h"

namespace teardown {
namespace {

// CUDA and HIP have the same numbers.
constexpr int kNotReady = 600;
constexpr int kJoinsACapture = 906;  // The default stream, while a blocking one is captured.
constexpr int kRelaxedCapture = 2;
constexpr unsigned kDisableTiming = 2;
constexpr auto kRecordPatience = std::chrono::milliseconds(5);

void check(int code) {
  if (code) throw std::runtime_error("the device has CUDA error " + std::to_string(code));
}

bool hasFinished(int code) {
  if (code != kNotReady) check(code);
  return code == 0;
}

struct Calls {
  static const Calls& of(const NcclApi& api) {
    if (api.rccl) {
      static const Calls hip{*api.device, dlopen(api.path.c_str(), RTLD_LAZY | RTLD_NOLOAD), true};
      return hip;
    }
    static const Calls cuda{*api.device, dlopen("libcuda.so.1", RTLD_NOW), false};
    return cuda;
  }
  Symbol find(const char* cuda, const char* rocm) const { return {library, isHip ? rocm : cuda}; }

  const DeviceApi& device;
  void* library;
  bool isHip;
  int (*exchangeMode)(int*) = find("cuThreadExchangeStreamCaptureMode",
                                   "hipThreadExchangeStreamCaptureMode");
  int (*isCapturing)(void*, int*) = find("cuStreamIsCapturing", "hipStreamIsCapturing");
  int (*queryStream)(void*) = find("cuStreamQuery", "hipStreamQuery");
  int (*create)(void**, unsigned) = find("cuEventCreate", "hipEventCreateWithFlags");
  int (*record)(void*, void*) = find("cuEventRecord", "hipEventRecord");
  int (*query)(void*) = find("cuEventQuery", "hipEventQuery");
  int (*destroy)(void*) = find("cuEventDestroy_v2", "hipEventDestroy");
};

// Puts the thread on the device, in the mode in which a query spoils no other stream's capture.
class Scope {
 public:
  Scope(const Calls& calls, int device)
      : calls_(calls), previous_(calls.device.current()), device_(device) {
    if (device != previous_ && !calls.device.bind(device)) {
      throw std::runtime_error("device " + std::to_string(device) + " cannot be used any more");
    }
    calls.exchangeMode(&mode_);
  }
  Scope(const Scope&) = delete;
  ~Scope() {
    calls_.exchangeMode(&mode_);
    if (device_ == previous_) return;
    calls_.device.restore(previous_);
    calls_.device.unbind(device_);
  }

 private:
  const Calls& calls_;
  const int previous_, device_;
  int mode_ = kRelaxedCapture;
};

bool isCapturing(const Calls& calls, void* stream) {
  int capturing = 0;
  int code = calls.isCapturing(stream, &capturing);
  if (capturing || code == kJoinsACapture) return true;
  check(code);
  return false;
}

}  // namespace

StreamState stateOfStream(const NcclApi& api, int device, void* stream) {
  const Calls& calls = Calls::of(api);
  Scope scope(calls, device);
  if (isCapturing(calls, stream)) return StreamState::capturing;
  return hasFinished(calls.queryStream(stream)) ? StreamState::idle : StreamState::busy;
}

struct StreamMark::Event {
  // `unusable` marks nothing: it has gone into a capture, or the device has an error.
  enum class State { recording, recorded, unusable };

  Event(const Calls& calls, int device) : calls(calls), device(device) {}
  ~Event() {
    if (handle) calls.destroy(handle);
  }

  State record(void* stream) try {
    Scope scope(calls, device);
    check(calls.create(&handle, kDisableTiming));
    check(calls.record(handle, stream));
    return isCapturing(calls, stream) ? State::unusable : State::recorded;
  } catch (const std::runtime_error&) {
    return State::unusable;
  }

  const Calls& calls;
  const int device;
  void* handle = nullptr;
  std::mutex mutex;  // Guards `state`.
  std::condition_variable changed;
  State state = State::recording;
};

StreamMark::StreamMark(const NcclApi& api, int device, void* stream)
    : event_(std::make_shared<Event>(Calls::of(api), device)) {
  SignalsBlocked blocked;
  std::thread([event = event_, stream] {
    pthread_setname_np(pthread_self(), "nccl-mark");
    Event::State state = event->record(stream);
    std::lock_guard lock(event->mutex);
    event->state = state;
    event->changed.notify_all();
  }).detach();
  std::unique_lock lock(event_->mutex);
  event_->changed.wait_for(lock, kRecordPatience,
                           [&] { return event_->state != Event::State::recording; });
}

bool StreamMark::isDone() const {
  {
    std::lock_guard lock(event_->mutex);
    if (event_->state != Event::State::recorded) return event_->state == Event::State::unusable;
  }
  Scope scope(event_->calls, event_->device);
  return hasFinished(event_->calls.query(event_->handle));
}

}  // namespace teardown
