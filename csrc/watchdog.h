// Looks for errors on the backends whose own watchdog no longer ends the process. It runs on a
// native thread, so a hang ends even if Python cannot run. The child of a fork watches nothing.
#pragma once

#include <cstdint>
#include <string>

#include "torch_backend.h"

namespace teardown {

// `thread` is the path in /proc of torch's watchdog thread, whose end counts as an error, or empty.
// So does a watchdog that makes no look for `silence` seconds, unless that is 0. If an error lasts
// `patience` seconds with no call to feedWatchdog(), the process exits 1.
void watchBackend(uintptr_t id, const TorchBackend& backend, const std::string& thread,
                  double patience, double silence);
// Once this has returned, the backend is not touched again.
void unwatchBackend(uintptr_t id);
bool watchdogIsSilent(uintptr_t id);
// Of some backend at the last look, as in TorchBackend::error().
int backendError();
// Says that Python is running. Returns whether any backend had an error at the last look.
bool feedWatchdog();

}  // namespace teardown
