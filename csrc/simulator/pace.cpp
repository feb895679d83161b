#include "pace.h"

#include <atomic>
#include <charconv>

namespace simulator {
namespace {

constexpr double kLongest = 86400;

bool isTime(double seconds) { return 0 <= seconds && seconds <= kLongest; }

// In whole numbers, which read the same in every locale.
uint64_t variable(const char* name) {
  uint64_t value = 0;
  if (const char* text = getenv(name)) std::from_chars(text, text + strlen(text), value);
  return value;
}

struct Switches {
  std::atomic<double> kernel{variable("SIMULATED_KERNEL_MICROSECONDS") / 1e6};
  std::atomic<double> collective{variable("SIMULATED_COLLECTIVE_MICROSECONDS") / 1e6};
  std::atomic<size_t> queue{variable("SIMULATED_LAUNCH_QUEUE")};
};

Switches& switches() {
  static Switches instance;
  return instance;
}

Work taking(Seconds time, Stream* stream, Work effect) {
  return [time, stream, effect = std::move(effect)] {
    if (stream->occupy(time) && effect) effect();
  };
}

}  // namespace

Pace pace() {
  return {Seconds(switches().kernel), Seconds(switches().collective), switches().queue};
}

void launchTimed(Stream* stream, Work effect) {
  Pace now = pace();
  if (now.kernel.count() > 0 || now.queue > 0) {
    stream->launch(taking(now.kernel, stream, std::move(effect)), now.queue);
  } else if (effect) {
    stream->pushOrRun(std::move(effect));
  }
}

extern "C" {

// Holds for what this process launches from now on.
int simulatedPace(double kernelSeconds, double collectiveSeconds, int queue) {
  if (!isTime(kernelSeconds) || !isTime(collectiveSeconds) || queue < 0) return kInvalidValue;
  switches().kernel = kernelSeconds;
  switches().collective = collectiveSeconds;
  switches().queue = queue;
  return kOk;
}

// Launches one kernel that takes this long.
int simulatedKernel(void* handle, double seconds) {
  if (!isTime(seconds)) return kInvalidValue;
  Stream* stream = streamOf(handle);
  stream->launch(taking(Seconds(seconds), stream, {}), pace().queue);
  return kOk;
}

}  // extern "C"
}  // namespace simulator
