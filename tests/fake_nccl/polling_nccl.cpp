// A library with NCCL's names that only polls, for the tests of the early wake. It is built in
// several ways, so that it imports poll through each kind of slot.
#include <poll.h>

#define UNUSED(name) \
  int name() { return 3; }

extern "C" {

int ncclGetVersion(int* version) { return *version = FAKE_VERSION, 0; }
UNUSED(ncclGetUniqueId)
UNUSED(ncclCommInitRankConfig)
UNUSED(ncclCommCuDevice)
UNUSED(ncclCommUserRank)
UNUSED(ncclCommCount)
UNUSED(ncclCommGetAsyncError)
UNUSED(ncclCommFinalize)
UNUSED(ncclCommDestroy)
UNUSED(ncclCommAbort)
UNUSED(ncclGroupStart)
UNUSED(ncclGroupEnd)

// Returns ten times poll's result, plus 1 if the descriptor is readable. With _FORTIFY_SOURCE, a
// count that the compiler cannot know makes this a call of __poll_chk.
int fakePoll(int descriptor, int count, int timeout) {
  pollfd watched[1] = {{descriptor, POLLIN, POLLIN}};
  int ready = poll(watched, count, timeout);
  return 10 * ready + (watched[0].revents & POLLIN);
}
}
