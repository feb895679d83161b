#include "stream_mark.h"

#include <stdexcept>
#include <string>

#include "symbol.h"

namespace teardown {
namespace {

// CUDA and HIP have the same numbers.
constexpr int kNotReady = 600;
constexpr int kJoinsACapture = 906;  // The default stream, while a blocking one is captured.
constexpr int kRelaxedCapture = 2;
constexpr unsigned kDisableTiming = 2;

void check(int code) {
  if (code) throw std::runtime_error("the device has CUDA error " + std::to_string(code));
}

bool hasFinished(int code) {
  if (code != kNotReady) check(code);
  return code == 0;
}

}  // namespace

struct StreamMark::Calls {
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
class StreamMark::Scope {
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

std::unique_ptr<StreamMark> StreamMark::record(const NcclApi& api, int device, void* stream) {
  const Calls& calls = Calls::of(api);
  Scope scope(calls, device);
  int capturing = 0, code = calls.isCapturing(stream, &capturing);
  if (capturing || code == kJoinsACapture) return nullptr;
  check(code);
  if (hasFinished(calls.queryStream(stream))) return nullptr;
  std::unique_ptr<StreamMark> mark(new StreamMark(calls, device));
  check(calls.create(&mark->event_, kDisableTiming));
  check(calls.record(mark->event_, stream));
  return mark;
}

StreamMark::~StreamMark() {
  if (event_) calls_.destroy(event_);
}

bool StreamMark::isDone() const {
  Scope scope(calls_, device_);
  return hasFinished(calls_.query(event_));
}

}  // namespace teardown
