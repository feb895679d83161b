#include "own_sockets.h"

#include <netinet/in.h>
#include <sys/socket.h>

#include "proc_entries.h"

namespace teardown {

std::vector<int> listeningPorts() {
  std::vector<int> ports;
  for (int descriptor : procEntries("/proc/self/fd")) {
    int listening = 0;
    socklen_t size = sizeof listening;
    if (getsockopt(descriptor, SOL_SOCKET, SO_ACCEPTCONN, &listening, &size) || !listening)
      continue;
    sockaddr_in6 address{};  // The port is at the same place for IPv4.
    size = sizeof address;
    if (getsockname(descriptor, reinterpret_cast<sockaddr*>(&address), &size)) continue;
    if (address.sin6_family == AF_INET || address.sin6_family == AF_INET6) {
      ports.push_back(ntohs(address.sin6_port));
    }
  }
  return ports;
}

}  // namespace teardown
