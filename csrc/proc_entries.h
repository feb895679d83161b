// The numbered entries of a folder under /proc, such as threads or descriptors.
#pragma once

#include <dirent.h>

#include <cctype>
#include <cstdlib>
#include <vector>

namespace teardown {

inline std::vector<int> procEntries(const char* folder) {
  std::vector<int> numbers;
  DIR* directory = opendir(folder);
  if (!directory) return numbers;
  while (dirent* entry = readdir(directory)) {
    if (std::isdigit(entry->d_name[0])) numbers.push_back(std::atoi(entry->d_name));
  }
  closedir(directory);
  return numbers;
}

}  // namespace teardown
