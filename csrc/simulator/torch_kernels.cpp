#include "torch_kernels.h"

#include <array>
#include <string>
#include <unordered_map>

#include "operation.h"
#include "redirect.h"

namespace simulator {
namespace {

// As the compiler mangles them. The parameters are a count, a functor and an array of pointers.
constexpr std::string_view kElementwise = "_ZN2at6native29vectorized_elementwise_kernel";
constexpr std::string_view kFill = "11FillFunctorI",
                           kMultiply = "13BinaryFunctorIiiiNS0_15binary_internal10MulFunctorIi";
constexpr size_t kIsMultiply = 0;

struct Known {
  std::mutex mutex;
  std::unordered_map<const void*, size_t> kernels;  // A fill's element size, or kIsMultiply.
};

Known& known() {
  static Known* instance = new Known;
  return *instance;
}

std::optional<size_t> classify(std::string_view name) {
  if (name.find(kMultiply) != name.npos) return kIsMultiply;
  size_t fill = name.find(kFill);
  if (fill == name.npos) return std::nullopt;
  std::string_view type = name.substr(fill + kFill.size());
  if (startsWith(type, "N3c104Half") || startsWith(type, "N3c108BFloat16")) return 2;
  for (auto [letters, size] : {std::pair{"abh", 1}, {"s", 2}, {"if", 4}, {"ld", 8}}) {
    if (strchr(letters, type[0])) return size;
  }
  return std::nullopt;
}

}  // namespace

Work torchKernel(const void* kernel, void** parameters) {
  std::unique_lock lock(known().mutex);
  auto found = known().kernels.find(kernel);
  if (found == known().kernels.end()) return {};
  size_t size = found->second, count = *static_cast<int*>(parameters[0]);
  lock.unlock();
  if (count * (size == kIsMultiply ? sizeof(int) : size) > kMaxPayload) return {};
  if (size == kIsMultiply) {
    return [count, data = *static_cast<std::array<uint32_t*, 3>*>(parameters[2])] {
      for (size_t index = 0; index < count; ++index)
        data[0][index] = data[1][index] * data[2][index];
    };
  }
  std::string value(static_cast<char*>(parameters[1]), size);
  return [count, value, out = *static_cast<char**>(parameters[2])] {
    for (size_t index = 0; index < count; ++index)
      value.copy(out + index * value.size(), value.size());
  };
}

// A library calls this for each of its kernels when it is loaded.
extern "C" void __cudaRegisterFunction(void*, const void* kernel, void*, const char* name) {
  if (strncmp(name, kElementwise.data(), kElementwise.size()) != 0) return;
  if (auto kind = classify(name)) {
    std::lock_guard lock(known().mutex);
    known().kernels[kernel] = *kind;
  }
}

}  // namespace simulator
