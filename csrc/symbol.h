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

}  // namespace teardown
