// A call into NCCL as the stand-in kernel sees it, and the values that it moves.
#pragma once

#include <string>
#include <vector>

namespace simulator {

// The most bytes that one rank's part of an operation can carry. It fits in one of NCCL's steps.
constexpr size_t kMaxPayload = 64 << 10;

struct Operation {
  enum Kind { kSend, kReceive, kAllReduce, kReduce, kReduceScatter, kAllGather, kBroadcast };

  Kind kind;
  const void* input;
  void* output;
  size_t count;       // As NCCL takes it: for kReduceScatter and kAllGather, one rank's share.
  int type;           // An ncclDataType_t.
  int peer = 0;       // The other rank of a send or a receive, or the root.
  int reduction = 0;  // An ncclRedOp_t.

  bool isCollective() const { return kind != kSend && kind != kReceive; }
  size_t bytes() const;

  // What this rank gives to its peers. Empty if that is nothing, or too large to carry.
  std::string contribution(int rank, int ranks) const;
  // Writes a receive's output.
  void deliver(const std::string& sent) const;
  // Writes a collective's output, given the contribution of each rank.
  void complete(const std::vector<std::string>& contributions, int rank) const;
};

}  // namespace simulator
