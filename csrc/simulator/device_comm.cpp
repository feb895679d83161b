#include "device_comm.h"

#include <malloc.h>

#include <algorithm>
#include <atomic>
#include <utility>

#include "machine.h"
#include "redirect.h"
#include "unmodelled.h"

namespace simulator {
namespace {

constexpr size_t kLargestHeader = 512;
constexpr ptrdiff_t kLargestPeer = 2048;

bool startsBlock(const std::optional<Block>& block, const void* pointer) {
  return block && block->base == reinterpret_cast<uintptr_t>(pointer);
}

// A device communicator starts with rank and size. Its abort flag is the first pointer to a
// pinned block, and its channels follow that pointer, so no version's exact layout is needed.
char** findAbortFlag(const Block& block) {
  auto** words = reinterpret_cast<char**>(block.base);
  size_t count = std::min(block.size, kLargestHeader) / sizeof *words;
  for (auto** word = words; word + 1 < words + count; ++word) {
    auto flag = findBlock(word[0]);
    if (startsBlock(flag, word[0]) && flag->pinned && startsBlock(findBlock(word[1]), words)) {
      return word;
    }
  }
  return nullptr;
}

}  // namespace

std::shared_ptr<DeviceComm> DeviceComm::at(void* address) {
  auto block = findBlock(address);
  if (!startsBlock(block, address) || block->pinned) return nullptr;
  if (!block->model) {
    char** flagWord = findAbortFlag(*block);
    if (!flagWord) return nullptr;
    auto model = std::make_shared<DeviceComm>(static_cast<const int*>(address), flagWord);
    block->model = attachModel(address, model);
  }
  return std::static_pointer_cast<DeviceComm>(block->model);
}

std::shared_ptr<DeviceComm> DeviceComm::behind(void* comm) {
  static auto count = reinterpret_cast<int (*)(void*, int*)>(ncclFunction("ncclCommCount"));
  static std::atomic<size_t> knownIndex{0};
  if (int ranks; !count || !comm || count(comm, &ranks) != 0) return nullptr;
  auto** words = static_cast<void**>(comm);
  if (knownIndex) return at(words[knownIndex]);
  for (size_t index = 1; index < malloc_usable_size(comm) / sizeof *words; ++index) {
    if (auto found = words[index] ? at(words[index]) : nullptr) {
      knownIndex = index;
      return found;
    }
  }
  notModelled("the communicators of this version of NCCL");
  return nullptr;
}

DeviceComm::DeviceComm(const int* start, char** flagWord)
    : rank(start[0]),
      ranks(start[1]),
      abortFlag_(reinterpret_cast<uint32_t*>(flagWord[0])),
      channel_(reinterpret_cast<Channel*>(flagWord[1])) {}

void DeviceComm::enqueue(const Operation& operation) {
  std::lock_guard lock(mutex_);
  queued_.push_back(operation);
  everQueued_ = true;
}

void DeviceComm::dropLast() {
  std::lock_guard lock(mutex_);
  if (!queued_.empty()) queued_.pop_back();
}

std::vector<Operation> DeviceComm::takeQueued() {
  std::lock_guard lock(mutex_);
  if (!everQueued_) notModelled("an NCCL kernel that no known NCCL function asked for");
  return std::exchange(queued_, {});
}

Link* DeviceComm::link(int peer, bool sends, bool forCollectives) {
  auto& link = links_[{peer, sends, forCollectives}];
  if (link) return link.get();
  ptrdiff_t peerSize = channel_->peers[1] - channel_->peers[0];
  if (0 < peerSize && peerSize < kLargestPeer) {
    char* connector = channel_->peers[peer] + peerSize / 4 * (2 * !sends + !forCollectives);
    link = Link::open(reinterpret_cast<char**>(connector), sends, forCollectives);
  }
  if (!link) notModelled("this kind of NCCL connection; its operations wait until an abort");
  return link.get();
}

}  // namespace simulator
