// The time that work takes, and how much of it a stream holds. All of it is off by default.
#pragma once

#include <chrono>

#include "machine.h"

namespace simulator {

using Seconds = std::chrono::duration<double>;

struct Pace {
  Seconds kernel{0}, collective{0};
  size_t queue = 0;  // 0 is no limit.
};

// From the environment as it is at the first launch, until simulatedPace() replaces it.
Pace pace();

// Launches a kernel that takes `pace().kernel`, and then does `effect` if there is one.
void launchTimed(Stream* stream, Work effect = {});

}  // namespace simulator
