#include "environment.h"

#include <unistd.h>

#include <cstring>
#include <deque>
#include <set>
#include <vector>

namespace teardown {

void replaceVariables(const std::map<std::string, std::optional<std::string>>& variables) {
  constexpr size_t kArraysKept = 64;  // A reader has long left any older one.
  // Never freed, since getenv's callers keep the text, also while the process exits.
  static auto* texts = new std::set<std::string>;
  static auto* arrays = new std::deque<std::vector<char*>>;
  std::vector<char*> entries;
  for (char** entry = environ; entry && *entry; ++entry) {
    if (!variables.count(std::string(*entry, strcspn(*entry, "=")))) entries.push_back(*entry);
  }
  for (const auto& [name, value] : variables) {
    if (!value) continue;
    entries.push_back(const_cast<char*>(texts->insert(name + "=" + *value).first->c_str()));
  }
  entries.push_back(nullptr);
  __atomic_store_n(&environ, arrays->emplace_back(std::move(entries)).data(), __ATOMIC_RELEASE);
  if (arrays->size() > kArraysKept) arrays->pop_front();
}

}  // namespace teardown
