// The faults that a test switches on, through the `simulated...` functions in faults.cpp.
#pragma once

namespace simulator {

// The sticky error of a device's context, or 0.
int stickyError(int device);

// Returns at once, unless a test has blocked the entry point `name`.
void waitIfBlocked(const char* name);

}  // namespace simulator
