#include "unmodelled.h"

#include <array>
#include <cstdio>
#include <map>
#include <mutex>
#include <set>
#include <utility>

namespace simulator {
namespace {

// A stand-in is called without its name, so each name needs a function of its own. There are more
// of them here than the CUDA runtime, the driver and cuDNN have functions.
constexpr size_t kStandIns = 2048;

struct Record {
  std::mutex mutex;
  std::set<std::string> said;
  std::map<std::string, size_t> indexOf;
  std::array<std::pair<std::string, int>, kStandIns> refusals;
};

// Never destroyed: stream threads outlive the static destructors.
Record& record() {
  static Record* instance = new Record;
  return *instance;
}

[[gnu::noinline]] int refuse(size_t index) {
  const auto& [name, code] = record().refusals[index];
  notModelled(name);
  return code;
}

template <size_t index>
int standIn() {
  return refuse(index);
}

template <size_t... index>
constexpr std::array<int (*)(), kStandIns> standIns(std::index_sequence<index...>) {
  return {&standIn<index>...};
}

}  // namespace

void notModelled(const std::string& what) {
  std::lock_guard lock(record().mutex);
  if (record().said.insert(what).second) {
    fprintf(stderr, "simulated device: not modelled: %s\n", what.c_str());
  }
}

void* refusal(const std::string& name, int code) {
  static constexpr auto functions = standIns(std::make_index_sequence<kStandIns>());
  std::lock_guard lock(record().mutex);
  size_t index = record().indexOf.try_emplace(name, record().indexOf.size()).first->second;
  if (index >= kStandIns - 1) {
    index = kStandIns - 1;
    record().refusals[index] = {"a CUDA function, of too many to name", code};
  } else if (record().refusals[index].first.empty()) {
    record().refusals[index] = {name, code};
  }
  return reinterpret_cast<void*>(functions[index]);
}

}  // namespace simulator
