// Sends calls that preloading does not reach to the simulated device. Only this process's memory
// is changed, never a file.
#pragma once

#include <functional>
#include <string_view>

namespace simulator {

// One of this library's entry points, or null.
void* entryPoint(const char* name);

// What stands in for a function of the CUDA runtime: its entry point, or a refusal. Null for one
// that is best left alone. `name` ends in a null character.
void* runtimeFunction(std::string_view name);

// Makes the libraries that are loaded from now on call `wrapper` for the exported function `name`,
// even if the executable defines it. Returns that function, or null if the process has none.
void* wrapExport(const char* name, void* wrapper);

// Makes each exported function of the loaded libraries with `library` in their path jump to
// `choose(name)`, unless that is null.
void redirectLibrary(const char* library, const std::function<void*(std::string_view)>& choose);

// The same for the shared CUDA runtime, if the process has loaded it by now.
void redirectSharedRuntime();

// NCCL's own function, also where the simulated device wraps it. Null if this version has none.
void* ncclFunction(const char* name);

bool isInsideNccl(const void* address);

inline bool startsWith(std::string_view text, std::string_view start) {
  return text.substr(0, start.size()) == start;
}

}  // namespace simulator
