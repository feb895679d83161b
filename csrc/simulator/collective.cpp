// What stands in for an NCCL kernel: a barrier around the ring, over NCCL's own links. It spins
// until its peers arrive or its abort flag rises, which is all of a kernel that teardown can see.
#include <unistd.h>

#include <algorithm>

#include "machine.h"

namespace simulator {
namespace {

using Counter = volatile uint64_t;

struct Channel {
  char** peers;  // For each rank: its send connectors, then as many receive connectors.
  int previous, next;
};

// The device communicator starts with rank and size. Its abort flag is the first pointer to a
// pinned block, and its channels follow that pointer, so no version's exact layout is needed.
char** findAbortFlag(void* deviceComm) {
  for (auto** word = static_cast<char**>(deviceComm);; ++word) {
    auto flag = findBlock(word[0]);
    if (!flag || !flag->pinned || flag->base != reinterpret_cast<uintptr_t>(word[0])) continue;
    auto channels = findBlock(word[1]);
    if (channels && channels->base == reinterpret_cast<uintptr_t>(deviceComm)) return word;
  }
}

void runRing(void* deviceComm) {
  int ranks = static_cast<int*>(deviceComm)[1];
  char** words = findAbortFlag(deviceComm);
  auto* aborted = reinterpret_cast<volatile uint32_t*>(words[0]);
  auto* channel = reinterpret_cast<Channel*>(words[1]);
  size_t receiveOffset = (channel->peers[1] - channel->peers[0]) / 2;
  Counter* out = *reinterpret_cast<Counter**>(channel->peers[channel->next]);
  Counter* in = *reinterpret_cast<Counter**>(channel->peers[channel->previous] + receiveOffset);

  for (int hop = 1; hop < ranks && !*aborted; ++hop) {
    uint64_t step = nextRingStep(deviceComm);
    if (out) *out = step;
    // A real kernel spins on the GPU, so a long wait should leave the CPU alone.
    for (unsigned pause = 50; !*aborted && (!in || *in < step);) {
      usleep(pause);
      pause = std::min(pause + pause / 8, 5000u);
    }
  }
}

}  // namespace

void launchCollective(void* stream, void* arguments) {
  void* deviceComm = *static_cast<void**>(arguments);
  streamOf(stream)->push([deviceComm] { runRing(deviceComm); });
}

}  // namespace simulator
