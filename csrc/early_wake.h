// Ends the 500 ms poll() of NCCL's proxy threads early while a teardown runs. Every free joins
// those threads, and they look at their stop flags only when that poll returns.
//
// The library's own import of poll is pointed at a wrapper, which calls whatever was there before.
// A call with any other timeout goes straight through. One of 500 ms also watches a Doorbell, which
// a teardown rings as it begins, and until the last teardown has ended it gets a short timeout.
// Either way NCCL sees an ordinary timeout, as it does twice a second anyway.
//
// The redirect is never undone and its state is never freed, so threads may poll through the exit.
// The child of a fork keeps the redirect, and starts with no teardown and no doorbell.
// docs/contributors/early-wake.md says why this is safe. The Python side decides on which versions.
#pragma once

#include <cstdint>
#include <string>

#include "nccl_api.h"

namespace teardown {

// Redirects the import of that copy of NCCL, or mends what has been undone since. Returns why it
// cannot, or an empty string. Any thread may call, and a repeated call costs about a microsecond.
std::string prepareEarlyWake(const NcclApi& api);

// What prepareEarlyWake() is expected to return. Changes nothing.
std::string whyNoEarlyWake(const NcclApi& api);

struct NcclCopy;

// Shortens the polls of one copy of NCCL while it lives, if that copy has been prepared. Any number
// may live at once, on any threads. It never blocks or throws.
class EarlyWake {
 public:
  explicit EarlyWake(const NcclApi& api, bool enabled = true);
  ~EarlyWake() { end(); }
  EarlyWake(const EarlyWake&) = delete;
  EarlyWake& operator=(const EarlyWake&) = delete;

  // Does nothing the second time, or in the child of a fork.
  void end();

 private:
  NcclCopy* copy_ = nullptr;
  unsigned forks_ = 0;
};

// For tests and campaigns, which count instead of timing.
struct EarlyWakeCounts {
  int teardowns;        // That are running now.
  uint64_t polls;       // Of 500 ms, that have gone through the wrapper.
  uint64_t endedEarly;  // Those that it has made time out early.
};
EarlyWakeCounts earlyWakeCounts(const NcclApi& api);

}  // namespace teardown
