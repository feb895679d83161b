// The stand-in passes messages over NCCL's own connections. It spins until its peers have done
// their part or its abort flag rises, which is all of a kernel that teardown can see.
#include "kernel.h"

#include <unistd.h>

#include <algorithm>
#include <thread>

#include "device_comm.h"
#include "faults.h"
#include "machine.h"
#include "pace.h"
#include "redirect.h"
#include "torch_kernels.h"
#include "unmodelled.h"

namespace simulator {
namespace {

constexpr unsigned kLongestPause = 5000;  // Microseconds between two looks at the abort flag.

// The sends and receives of one kernel with one peer. Each of them puts one message on the link to
// the peer and takes one from it, so a send waits for its receive, as a large one does on a GPU.
class Exchange {
 public:
  Exchange(DeviceComm& comm, int peer) : comm_(comm), peer_(peer), offers_(comm.offers[peer]) {}

  void add(const Operation& operation) {
    (operation.kind == Operation::kSend ? sends_ : receives_).push_back(&operation);
  }

  // Does what can be done without waiting. True once all the operations are complete.
  bool advance() {
    size_t total = sends_.size() + receives_.size();
    if (peer_ == comm_.rank) {
      for (; put_ < total; ++put_) accept(message(put_));
    } else {
      Link *out = comm_.link(peer_, true, false), *in = comm_.link(peer_, false, false);
      if (!out || !in) return false;
      while (put_ < total && out->put(message(put_))) ++put_;
      for (std::optional<Message> next; taken_ < total && (next = in->take()); ++taken_) {
        accept(*next);
      }
      if (put_ < total || taken_ < total || !out->flushed()) return false;
    }
    if (offers_.receives < sends_.size() || offers_.sends.size() < receives_.size()) return false;
    offers_.receives -= sends_.size();
    for (const Operation* receive : receives_) {
      receive->deliver(offers_.sends.front());
      offers_.sends.erase(offers_.sends.begin());
    }
    return true;
  }

 private:
  // The sends go first, and the first message tells of all the receives. So the peer has what it
  // needs in time, however it has grouped its own operations.
  Message message(size_t index) const {
    Message message;
    if (index == 0) message.header.receives = receives_.size();
    if (index < sends_.size()) {
      message.header.shape = 1;
      message.payload = sends_[index]->contribution(comm_.rank, comm_.ranks);
    }
    return message;
  }

  void accept(const Message& message) {
    offers_.receives += message.header.receives;
    if (message.header.shape) offers_.sends.push_back(message.payload);
  }

  DeviceComm& comm_;
  int peer_;
  DeviceComm::Offers& offers_;
  std::vector<const Operation*> sends_, receives_;
  size_t put_ = 0, taken_ = 0;
};

uint64_t shapeOf(const Operation& operation) {
  uint64_t shape = operation.count;
  for (int part : {int{operation.kind}, operation.type, operation.peer})
    shape = shape * 4099 + part;
  return shape;
}

class Kernel {
 public:
  Kernel(DeviceComm& comm, int device) : comm_(comm), device_(device) {}

  // The time comes first, so that the operations end that long after their last rank has come.
  void run(const std::vector<Operation>& operations, Seconds time) {
    if (time.count() > 0 && !take(time)) return;
    std::map<int, Exchange> exchanges;
    for (const Operation& operation : operations) {
      if (!operation.isCollective()) {
        exchanges.try_emplace(operation.peer, comm_, operation.peer).first->second.add(operation);
      } else if (!runCollective(operation)) {
        return;
      }
    }
    spinUntil([&] {
      for (auto it = exchanges.begin(); it != exchanges.end();) {
        it = it->second.advance() ? exchanges.erase(it) : std::next(it);
      }
      return exchanges.empty();
    });
  }

 private:
  // False if the kernel was ended first. A real kernel spins on the GPU, so a long wait should
  // leave the CPU alone.
  template <typename Condition>
  bool spinUntil(Condition condition) {
    for (unsigned pause = 50; !comm_.aborted() && !stickyError(device_);) {
      if (condition()) return true;
      usleep(pause);
      pause = std::min(pause + pause / 8, kLongestPause);
    }
    return false;
  }

  bool take(Seconds time) {
    using Clock = std::chrono::steady_clock;
    for (auto end = Clock::now() + time; !comm_.aborted() && !stickyError(device_);) {
      Seconds left = end - Clock::now();
      if (left.count() <= 0) return true;
      std::this_thread::sleep_for(std::min(left, Seconds(kLongestPause / 1e6)));
    }
    return false;
  }

  // Every rank's contribution goes once around the ring, and then each rank works out its output.
  bool runCollective(const Operation& operation) {
    Link *out = comm_.link(comm_.next(), true, true),
         *in = comm_.link(comm_.previous(), false, true);
    if (!out || !in) return spinUntil([] { return false; });
    std::vector<std::string> contributions(comm_.ranks);
    contributions[comm_.rank] = operation.contribution(comm_.rank, comm_.ranks);
    Message passing{{comm_.rank, 0, shapeOf(operation)}, contributions[comm_.rank]};
    bool matched = true;
    // The proxy expects the two laps of an all-reduce. The second carries nothing new.
    int lap = comm_.ranks - 1;
    for (int hop = 0; hop < 2 * lap; ++hop) {
      bool sent = hop >= lap && !out->usesProxy(), expected = hop < lap || in->usesProxy();
      std::optional<Message> next;
      auto step = [&] {
        sent = sent || out->put(hop < lap ? passing : Message{});
        if (expected && !next) next = in->take();
        return sent && (next || !expected);
      };
      if (!spinUntil(step)) return false;
      if (hop >= lap) continue;
      passing = std::move(*next);
      matched = matched && passing.header.shape == shapeOf(operation);
      contributions.at(passing.header.origin) = passing.payload;
    }
    if (!spinUntil([&] { return out->flushed(); })) return false;
    if (matched) {
      operation.complete(contributions, comm_.rank);
    } else {
      notModelled("collectives that differ between ranks; they end, where a GPU may hang");
    }
    return true;
  }

  DeviceComm& comm_;
  int device_;
};

}  // namespace

void launchKernel(const void* kernel, void** parameters, void* handle) {
  Stream* stream = streamOf(handle);
  if (!isInsideNccl(kernel)) return launchTimed(stream, torchKernel(kernel, parameters));
  auto comm = DeviceComm::at(*static_cast<void**>(parameters[0]));
  if (!comm) return launchTimed(stream);  // The arithmetic of a communicator of one rank.
  Pace now = pace();
  auto run = [comm, device = stream->device, operations = comm->takeQueued(), now] {
    Kernel(*comm, device).run(operations, now.collective);
  };
  stream->launch(std::move(run), now.queue);
}

}  // namespace simulator
