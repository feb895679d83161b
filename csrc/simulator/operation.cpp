#include "operation.h"

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "unmodelled.h"

namespace simulator {
namespace {

enum Type { kInt8, kUint8, kInt32, kUint32, kInt64, kUint64, kFloat16, kFloat32, kFloat64, kBf16 };
enum Reduction { kSum, kProduct, kMax, kMin, kAverage };

constexpr char kLargeValues[] = "the values of an NCCL operation of more than 64 KiB";

template <typename T>
void reduceAs(const Operation& operation, const std::vector<std::string>& parts, size_t offset) {
  for (size_t index = 0; index < operation.count; ++index) {
    T total{};
    for (size_t rank = 0; rank < parts.size(); ++rank) {
      T value;
      memcpy(&value, parts[rank].data() + offset + index * sizeof value, sizeof value);
      if (rank == 0) {
        total = value;
      } else if (operation.reduction == kMax || operation.reduction == kMin) {
        total = operation.reduction == kMax ? std::max(total, value) : std::min(total, value);
      } else {
        total = operation.reduction == kProduct ? total * value : total + value;
      }
    }
    if (operation.reduction == kAverage) total /= static_cast<T>(parts.size());
    static_cast<T*>(operation.output)[index] = total;
  }
}

void reduce(const Operation& operation, const std::vector<std::string>& parts, size_t offset) {
  if (operation.reduction > kAverage) return notModelled("the values of a pre-multiplied sum");
  switch (operation.type) {
    case kInt8:
      return reduceAs<int8_t>(operation, parts, offset);
    case kUint8:
      return reduceAs<uint8_t>(operation, parts, offset);
    case kInt32:
      return reduceAs<int32_t>(operation, parts, offset);
    case kUint32:
      return reduceAs<uint32_t>(operation, parts, offset);
    case kInt64:
      return reduceAs<int64_t>(operation, parts, offset);
    case kUint64:
      return reduceAs<uint64_t>(operation, parts, offset);
    case kFloat32:
      return reduceAs<float>(operation, parts, offset);
    case kFloat64:
      return reduceAs<double>(operation, parts, offset);
    default:
      return notModelled("the values of a reduction of 8-bit or 16-bit floats");
  }
}

size_t inputBytes(const Operation& operation, size_t ranks) {
  return operation.bytes() * (operation.kind == Operation::kReduceScatter ? ranks : 1);
}

}  // namespace

size_t Operation::bytes() const {
  if (type == kInt64 || type == kUint64 || type == kFloat64) return 8 * count;
  if (type == kInt32 || type == kUint32 || type == kFloat32) return 4 * count;
  return type == kFloat16 || type == kBf16 ? 2 * count : count;
}

std::string Operation::contribution(int rank, int ranks) const {
  size_t size = inputBytes(*this, ranks);
  if (size > kMaxPayload) notModelled(kLargeValues);
  if (size == 0 || size > kMaxPayload || (kind == kBroadcast && rank != peer)) return {};
  return {static_cast<const char*>(input), size};
}

void Operation::deliver(const std::string& sent) const {
  if (bytes() > kMaxPayload) return notModelled(kLargeValues);
  if (sent.size() != bytes()) return notModelled("a send and a receive of different sizes");
  sent.copy(static_cast<char*>(output), sent.size());
}

void Operation::complete(const std::vector<std::string>& contributions, int rank) const {
  if (inputBytes(*this, contributions.size()) > kMaxPayload) return;
  if (kind == kBroadcast) return deliver(contributions[peer]);
  if (kind == kAllGather) {
    char* next = static_cast<char*>(output);
    for (const std::string& part : contributions) next += part.copy(next, part.size());
  } else if (kind != kReduce || rank == peer) {
    reduce(*this, contributions, kind == kReduceScatter ? rank * bytes() : 0);
  }
}

}  // namespace simulator
