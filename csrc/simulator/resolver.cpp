// torch's store asks DNS for the name of each peer, and answers nobody while it waits for that. A
// simulated job is on loopback, so it gets the number instead.
#include <dlfcn.h>
#include <netdb.h>

extern "C" int getnameinfo(const sockaddr* address, socklen_t size, char* host, socklen_t hostSize,
                           char* service, socklen_t serviceSize, int flags) {
  static auto next = reinterpret_cast<decltype(&getnameinfo)>(dlsym(RTLD_NEXT, "getnameinfo"));
  if (!(flags & NI_NAMEREQD)) flags |= NI_NUMERICHOST;
  return next(address, size, host, hostSize, service, serviceSize, flags);
}
