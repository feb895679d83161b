// Changes environment variables while other threads may be inside getenv.
#pragma once

#include <map>
#include <optional>
#include <string>

namespace teardown {

// Sets each variable, or removes it if it has no value. setenv may free the array that a reader is
// going through. This publishes a new array instead. For one thread at a time.
void replaceVariables(const std::map<std::string, std::optional<std::string>>& variables);

}  // namespace teardown
