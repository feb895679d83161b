// Keeps `Clock` from running while the process is stopped, as under a scheduler's suspend.
#pragma once

namespace teardown {

// Makes sure that a thread is ticking. That thread ends a few seconds after the last call.
void keepTime();

}  // namespace teardown
