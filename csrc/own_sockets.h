// What this process listens on.
#pragma once

#include <vector>

namespace teardown {

// The TCP ports of this process's listening sockets. Opens, copies and closes none of them.
std::vector<int> listeningPorts();

}  // namespace teardown
