#include "faults.h"

#include <unistd.h>

#include <atomic>

#include "machine.h"
#include "redirect.h"

namespace simulator {
namespace {

std::atomic<int> stickyErrors[kDevices];
std::atomic<const char*> blockedName{nullptr};
std::atomic<int> blockedCalls{0};

bool isBlocked(const char* name) {
  const char* blocked = blockedName;
  return blocked && strcmp(blocked, name) == 0;
}

}  // namespace

int stickyError(int device) { return stickyErrors[device]; }

void waitIfBlocked(const char* name) {
  if (!isBlocked(name)) return;
  ++blockedCalls;
  while (isBlocked(name)) usleep(2000);
  --blockedCalls;
}

extern "C" {

// Ends the work on the calling thread's device, as an illegal address in a kernel does. From then
// on, every call that needs that device's context returns the error.
void simulatedStickyError() {
  stickyErrors[currentDevice()] = kIllegalAddress;
  for (Stream* stream : allStreams()) stream->wakeWaiters();
}

// Makes every call to the CUDA function `name` block, until this is called with another name or
// with null. Returns kInvalidValue for a function that the simulated device does not have.
int simulatedBlockCall(const char* name) {
  if (name && (strncmp(name, "cu", 2) != 0 || !entryPoint(name))) return kInvalidValue;
  blockedName = name ? strdup(name) : nullptr;  // Never freed: other threads may be reading it.
  return kOk;
}

// How many threads are inside the blocked function.
int simulatedBlockedCalls() { return blockedCalls; }

}  // extern "C"
}  // namespace simulator
