// What the simulated device does about the things that it does not model.
#pragma once

#include <string>

namespace simulator {

// Says on standard error, once in each process, that `what` is not modelled.
void notModelled(const std::string& what);

// A function to stand in for `name`. When called, it says that and returns `code`.
void* refusal(const std::string& name, int code);

}  // namespace simulator
