// One direction of one of NCCL's own connections, as a queue of messages.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "operation.h"

namespace simulator {

struct Header {
  int32_t origin = 0;    // In a collective: the rank whose contribution this is.
  int32_t receives = 0;  // Between two ranks: how many receives the sender has just started.
  uint64_t shape = 0;    // Equal for collectives that match. Between two ranks: 1 for a send.
  uint64_t length = 0;   // Of the payload. `put` sets it.
};

struct Message {
  Header header;
  std::string payload;
};

constexpr size_t kMaxMessage = sizeof(Header) + kMaxPayload;

// For the one kernel that runs on a communicator at a time. No method blocks.
class Link {
 public:
  // `connector` is an ncclConnInfo on the device. Null if NCCL has not connected it, or if its
  // layout is not known.
  static std::unique_ptr<Link> open(char** connector, bool sends, bool forCollectives);
  virtual ~Link() = default;

  // False while the link is full.
  virtual bool put(const Message& message) = 0;
  virtual std::optional<Message> take() = 0;
  // Whether everything that was put has left this process.
  virtual bool flushed() const = 0;
  // Whether NCCL's proxy thread carries the messages, and so expects an exact number of them.
  virtual bool usesProxy() const = 0;
};

}  // namespace simulator
