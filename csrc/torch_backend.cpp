#include "torch_backend.h"

#include <cstring>
#include <exception>
#include <numeric>

#include "symbol.h"

namespace teardown {
namespace {

// In a virtual table, two words come before the place that an object points to.
constexpr int kTableHeader = 2;
constexpr const char* kHeartbeat = "18getWatchdogHeartbtEv";
constexpr size_t kLargestBackend = 2048;  // In words. The classic one has about 200.

}  // namespace

std::optional<TorchBackend> TorchBackend::of(const std::string& library, void* object) {
  for (std::string name : {"4c10d16ProcessGroupNCCL", "4c10d5nccl216ProcessGroupNCCL"}) {
    auto table = findLoaded<void**>(library, "_ZTVN" + name + "E");
    if (!table || *static_cast<void***>(object) != table + kTableHeader) continue;
    TorchBackend backend;
    backend.object_ = object;
    backend.getError_ = findLoaded<int (*)(void*)>(library, "_ZN" + name + "8getErrorEv");
    backend.getCommPtr_ = findLoaded<long (*)(void*)>(library, "_ZN" + name + "10getCommPtrEv");
    if (!backend.getCommPtr_) {  // The newer backend's is const.
      backend.getCommPtr_ = findLoaded<long (*)(void*)>(library, "_ZNK" + name + "10getCommPtrEv");
    }
    backend.getHeartbeat_ = findLoaded<uint64_t (*)(void*)>(library, "_ZNK" + name + kHeartbeat);
    backend.getSequenceNumber_ =
        findLoaded<uint64_t (*)(void*)>(library, "_ZN" + name + "25getSequenceNumberForGroupEv");
    backend.checkWorkQueue_ =
        findLoaded<void (*)(void*)>(library, "_ZN" + name + "14checkWorkQueueEv");
    if (backend.getError_) return backend;
  }
  return std::nullopt;
}

std::optional<uint64_t> TorchBackend::heartbeat() const {
  return getHeartbeat_ ? std::optional(getHeartbeat_(object_)) : std::nullopt;
}

// The first count has a getter, which returns that one field. Given an object in which each word
// holds its own index, it says where the field is. The second count follows it.
std::vector<uintptr_t> TorchBackend::counters() const {
  if (!getSequenceNumber_) return {};
  std::vector<uint64_t> indices(kLargestBackend);
  std::iota(indices.begin(), indices.end(), 0);
  uint64_t index = getSequenceNumber_(indices.data());
  if (index == 0 || index >= kLargestBackend) return {};
  uintptr_t first = reinterpret_cast<uintptr_t>(object_) + index * sizeof(uint64_t);
  return {first, first + sizeof(uint64_t)};
}

bool heartbeatsCanBeRead(const std::string& library) {
  return findLoaded<void*>(library, std::string("_ZNK4c10d16ProcessGroupNCCL") + kHeartbeat) !=
         nullptr;
}

bool TorchBackend::wasAborted() const {
  try {
    if (getCommPtr_) getCommPtr_(object_);
    return false;
  } catch (const std::exception& error) {
    return strstr(error.what(), "communicator was aborted") != nullptr;
  }
}

void* TorchBackend::communicator() const {
  try {
    return getCommPtr_ ? reinterpret_cast<void*>(getCommPtr_(object_)) : nullptr;
  } catch (const std::exception&) {
    return nullptr;
  }
}

std::optional<std::string> prefixedKey(const std::string& library, void* store,
                                       const std::string& key) {
  auto table = findLoaded<void**>(library, "_ZTVN4c10d11PrefixStoreE");
  auto join = findLoaded<std::string (*)(void*, const std::string&)>(
      library,
      "_ZN4c10d11PrefixStore7joinKeyERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE");
  if (!table || !join || !_GLIBCXX_USE_CXX11_ABI) return std::nullopt;
  if (*static_cast<void***>(store) != table + kTableHeader) return std::nullopt;
  return join(store, key);
}

}  // namespace teardown
