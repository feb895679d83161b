// Cuts short the 500 ms poll of NCCL's proxy threads, which every free waits for.
//
// The threads look at their stop flags whenever poll() returns, but retry when it is interrupted.
// So a thread is sent SIGURG, and the handler changes the interrupted call's result from EINTR to
// 0. The thread sees an ordinary timeout that came early: no socket is touched, and the thread of
// a communicator that stays open goes back to sleep.
#pragma once

#include <string>

#include "nccl_api.h"

namespace teardown {

// Why this process cannot wake the proxy threads of `api`, or empty if it can.
std::string whyProxiesCannotWake(const NcclApi& api);

// Wakes every thread that is asleep in that poll now, and returns how many. Never blocks.
// Any thread may call, once whyProxiesCannotWake() has found nothing.
int wakeProxies(const NcclApi& api);

}  // namespace teardown
