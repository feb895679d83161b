// Typed symbol look-up that fails by name.
#pragma once

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace teardown {

// Converts to the function pointer that it initializes.
class Symbol {
 public:
  Symbol(void* library, const char* name) : address_(dlsym(library, name)) {
    if (!address_) throw std::runtime_error(std::string("the symbol ") + name + " is missing");
  }
  template <typename Function>
  operator Function*() const {
    return reinterpret_cast<Function*>(address_);
  }

 private:
  void* address_;
};

// Null if the library is not loaded, or lacks the symbol. Only for one that is never unloaded.
template <typename Pointer>
Pointer findLoaded(const std::string& library, const std::string& name) {
  void* handle = dlopen(library.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  if (!handle) return nullptr;
  void* address = dlsym(handle, name.c_str());
  dlclose(handle);
  return reinterpret_cast<Pointer>(address);
}

}  // namespace teardown
