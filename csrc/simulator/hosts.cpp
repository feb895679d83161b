// Places each rank on a host, for `simulate --ranks-per-host`. NCCL tells hosts apart by
// NCCL_HOSTID, and joins them by sockets. The value is made up when NCCL asks for it, because a
// rank that was forked or spawned learns who it is only after it has started.
#include <algorithm>
#include <cstdio>

#include "machine.h"

extern "C" char* getenv(const char* name) {
  char* value = secure_getenv(name);
  if (value || strcmp(name, "NCCL_HOSTID") != 0) return value;
  const char* ranksPerHost = secure_getenv("SIMULATED_RANKS_PER_HOST");
  if (!ranksPerHost) return nullptr;
  const char* rank = secure_getenv("RANK");
  int index = rank ? atoi(rank) : simulator::currentDevice();
  thread_local char host[32];
  snprintf(host, sizeof host, "simulated-host-%d", index / std::max(atoi(ranksPerHost), 1));
  return host;
}
