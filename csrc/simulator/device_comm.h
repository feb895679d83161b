// An NCCL communicator as its kernels see it, in device memory.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <tuple>
#include <vector>

#include "link.h"
#include "operation.h"

namespace simulator {

// It belongs to the block that holds NCCL's device communicator, and to the kernels that use it.
// Any thread may use the queue. The rest is for the one kernel that NCCL runs on it at a time.
class DeviceComm {
 public:
  // The one behind an ncclComm_t. Null if the communicator is not ready for work.
  static std::shared_ptr<DeviceComm> behind(void* comm);
  // The one at this device address, or null.
  static std::shared_ptr<DeviceComm> at(void* address);

  DeviceComm(const int* start, char** flagWord);

  // Operations wait here from the call into NCCL until the launch of its next kernel.
  void enqueue(const Operation& operation);
  void dropLast();
  std::vector<Operation> takeQueued();

  bool aborted() const { return *abortFlag_ != 0; }
  int previous() const { return channel_->previous; }
  int next() const { return channel_->next; }
  // Null, and said so, if the connection cannot be used.
  Link* link(int peer, bool sends, bool forCollectives);

  // What a peer has offered and no operation has matched yet.
  struct Offers {
    std::vector<std::string> sends;
    size_t receives = 0;
  };
  std::map<int, Offers> offers;

  const int rank, ranks;

 private:
  struct Channel {
    char** peers;  // For each rank: two send connectors, then two receive connectors.
    int previous, next;
  };

  const volatile uint32_t* abortFlag_;
  const Channel* channel_;
  std::map<std::tuple<int, bool, bool>, std::unique_ptr<Link>> links_;
  std::mutex mutex_;
  std::vector<Operation> queued_;
  bool everQueued_ = false;
};

}  // namespace simulator
