#include "link.h"

#include <algorithm>
#include <atomic>

#include "machine.h"

namespace simulator {
namespace {

using Counter = std::atomic<uint64_t>;

// Returns the number of bytes written.
size_t write(char* slot, const Message& message) {
  Header header = message.header;
  header.length = message.payload.size();
  memcpy(slot, &header, sizeof header);
  return sizeof header + message.payload.copy(slot + sizeof header, header.length);
}

Message read(const char* slot) {
  Message message;
  memcpy(&message.header, slot, sizeof(Header));
  message.payload.assign(slot + sizeof(Header), std::min(message.header.length, kMaxPayload));
  return message;
}

// Both ranks of a host have mapped the connection's buffers, and only kernels touch those. So the
// first buffer can have a layout of our own, which suits every version of NCCL.
class SharedMemoryLink final : public Link {
 public:
  explicit SharedMemoryLink(char* buffer) : queue_(*reinterpret_cast<Queue*>(buffer)) {}

  bool put(const Message& message) override {
    if (queue_.written - queue_.taken == kSlots) return false;
    write(queue_.slots[queue_.written % kSlots], message);
    ++queue_.written;
    return true;
  }

  std::optional<Message> take() override {
    if (queue_.written == queue_.taken) return std::nullopt;
    Message message = read(queue_.slots[queue_.taken % kSlots]);
    ++queue_.taken;
    return message;
  }

  bool flushed() const override { return true; }
  bool usesProxy() const override { return false; }

 private:
  static constexpr size_t kSlots = 4;
  struct Queue {
    Counter written, taken;
    char slots[kSlots][kMaxMessage];
  };
  Queue& queue_;
};

// Between hosts, NCCL's proxy thread carries the data over a socket. This plays the kernel's part
// in NCCL's "simple" protocol: the buffer has eight steps, `tail` counts those that were filled,
// and `head` those that were emptied. A message is one chunk, with all its bytes in the first
// slice.
class SocketLink final : public Link {
 public:
  static constexpr int kSteps = 8;

  // Where the proxy reads how many bytes each step holds. On a new connection all are -1.
  struct Sizes {
    char* first;
    size_t stride, width;
    bool allUnset() const {
      for (int step = 0; step < kSteps; ++step) {
        if (*reinterpret_cast<const int*>(first + step * stride) != -1) return false;
      }
      return true;
    }
  };

  SocketLink(char* buffer, char* tail, char* head, Sizes sizes, bool forCollectives)
      : buffer_(buffer),
        tail_(*reinterpret_cast<Counter*>(tail)),
        head_(*reinterpret_cast<Counter*>(head)),
        sizes_(sizes),
        sliceSteps_(forCollectives ? 2 : 1),
        chunkSteps_(forCollectives ? 4 : 1) {}

  bool put(const Message& message) override {
    if (step_ + chunkSteps_ > head_ + kSteps) return false;
    uint64_t size = write(slot(), message);
    for (uint64_t step = step_; step < step_ + chunkSteps_; step += sliceSteps_, size = 0) {
      memcpy(sizes_.first + step % kSteps * sizes_.stride, &size, sizes_.width);
    }
    tail_ = step_ += chunkSteps_;
    return true;
  }

  std::optional<Message> take() override {
    if (tail_ < step_ + chunkSteps_) return std::nullopt;
    Message message = read(slot());
    head_ = step_ += chunkSteps_;
    return message;
  }

  bool flushed() const override { return head_ >= step_; }
  bool usesProxy() const override { return true; }

 private:
  static constexpr size_t kStepBytes = (4 << 20) / kSteps;  // `simulate` sets NCCL_BUFFSIZE.
  char* slot() const { return buffer_ + step_ % kSteps * kStepBytes; }

  char* buffer_;
  Counter &tail_, &head_;
  Sizes sizes_;
  uint64_t sliceSteps_, chunkSteps_, step_ = 0;
};

}  // namespace

// A connector starts with one buffer for each of three protocols, of which "simple" is the last.
// Its next two pointers that are not null are the tail and the head.
std::unique_ptr<Link> Link::open(char** connector, bool sends, bool forCollectives) {
  if (!connector[2]) return nullptr;
  if (!findBlock(connector[2])) return std::make_unique<SharedMemoryLink>(connector[0]);
  char** counters = std::find_if(connector + 3, connector + 8, [](char* word) { return word; });
  if (!findBlock(counters[0]) || !findBlock(counters[1])) return nullptr;
  // One cache line after the tail come eight ints, or from NCCL 2.20 eight ncclConnFifo records,
  // which grew after 2.30.
  char* fifo = counters[0] + 128;
  for (SocketLink::Sizes sizes :
       {SocketLink::Sizes{fifo, 4, 4}, {fifo + 8, 24, 8}, {fifo + 16, 32, 8}}) {
    if (sends && !sizes.allUnset()) continue;
    return std::make_unique<SocketLink>(connector[2], counters[0], counters[1], sizes,
                                        forCollectives);
  }
  return nullptr;
}

}  // namespace simulator
