// Wraps the NCCL functions that enqueue work. Each notes its operation for the stand-in kernel,
// and then has NCCL itself connect the ranks, brief its proxy threads and launch that kernel.
#include <cstdlib>

#include "device_comm.h"
#include "redirect.h"
#include "unmodelled.h"

using namespace simulator;

namespace {

enum Result { kSuccess = 0, kInvalidUsage = 5, kInProgress = 7 };
constexpr int kBytes = 0, kSum = 0;

bool failed(int result) { return result != kSuccess && result != kInProgress; }

template <typename... Arguments>
int nccl(const char* name, Arguments... arguments) {
  auto function = reinterpret_cast<int (*)(Arguments...)>(ncclFunction(name));
  if (function) return function(arguments...);
  notModelled(std::string(name) + ", which the NCCL under the simulated device does not have");
  return kInvalidUsage;
}

// `call` is the call as the program made it.
template <typename Call>
int collective(const Operation& operation, void* comm, void* stream, Call call) {
  auto device = DeviceComm::behind(comm);
  if (!device || device->ranks == 1 || operation.count == 0) return call();
  device->enqueue(operation);
  // Between hosts the proxy expects as many steps as the operation's kind and size call for. With
  // the smallest all-reduce in its place, the stand-in knows that number.
  bool mayCrossHosts =
      getenv("NCCL_HOSTID") && 0 <= operation.peer && operation.peer < device->ranks;
  void* buffer = operation.output ? operation.output : const_cast<void*>(operation.input);
  int result = mayCrossHosts
                   ? nccl("ncclAllReduce", buffer, buffer, size_t{1}, kBytes, kSum, comm, stream)
                   : call();
  if (failed(result)) device->dropLast();
  return result;
}

template <typename Body>
int inGroup(Body body) {
  if (int result = nccl("ncclGroupStart"); failed(result)) return result;
  int result = body(), end = nccl("ncclGroupEnd");
  return failed(result) ? result : end;
}

// A send or a receive becomes one message in each direction. kernel.cpp says why.
int exchange(const Operation& operation, void* comm, void* stream) {
  static char unread[kMaxMessage + 1];
  auto device = DeviceComm::behind(comm);
  return inGroup([&] {
    int result = nccl("ncclSend", unread, kMaxMessage, kBytes, operation.peer, comm, stream);
    if (!failed(result)) {
      // A send to oneself is dropped before the launch if both buffers are the same.
      result = nccl("ncclRecv", unread + 1, kMaxMessage, kBytes, operation.peer, comm, stream);
    }
    if (device && !failed(result)) device->enqueue(operation);
    return result;
  });
}

// For the collectives that NCCL itself makes of sends and receives. `input` and `output` hold a
// share for each rank, except on the side of a `root`, where there is one share for that rank.
enum class Pattern { kAllToAll, kGather, kScatter };

int exchangeShares(Pattern pattern, const void* input, void* output, size_t count, int type,
                   int root, void* comm, void* stream) {
  auto device = DeviceComm::behind(comm);
  if (!device) return kInvalidUsage;
  size_t share = Operation{Operation::kSend, input, output, count, type}.bytes();
  return inGroup([&] {
    int result = kSuccess;
    for (int peer = 0; peer < device->ranks && !failed(result); ++peer) {
      bool sends = pattern == Pattern::kGather ? peer == root : device->rank == root;
      bool receives = pattern == Pattern::kGather ? device->rank == root : peer == root;
      auto* from =
          static_cast<const char*>(input) + (pattern == Pattern::kGather ? 0 : peer * share);
      auto* to = static_cast<char*>(output) + (pattern == Pattern::kScatter ? 0 : peer * share);
      if (sends || pattern == Pattern::kAllToAll) {
        result = exchange({Operation::kSend, from, nullptr, count, type, peer}, comm, stream);
      }
      if (!failed(result) && (receives || pattern == Pattern::kAllToAll)) {
        result = exchange({Operation::kReceive, nullptr, to, count, type, peer}, comm, stream);
      }
    }
    return result;
  });
}

int refuse(const char* name) {
  notModelled(name);
  return kInvalidUsage;
}

}  // namespace

// NCCL 2.32 has a twin of each collective, with tuning options as one more argument.
#define WITH_TWIN(name, parameters, ...)          \
  extern "C" int name parameters { __VA_ARGS__; } \
  extern "C" int name##Config parameters { __VA_ARGS__; }

#define BUFFERS const void *in, void *out, size_t count, int type
#define WHERE void *comm, void *stream

WITH_TWIN(ncclAllReduce, (BUFFERS, int op, WHERE),
          return collective({Operation::kAllReduce, in, out, count, type, 0, op}, comm, stream,
                            [&] {
                              return nccl("ncclAllReduce", in, out, count, type, op, comm, stream);
                            }))
WITH_TWIN(ncclReduce, (BUFFERS, int op, int root, WHERE),
          return collective({Operation::kReduce, in, out, count, type, root, op}, comm, stream,
                            [&] {
                              return nccl("ncclReduce", in, out, count, type, op, root, comm,
                                          stream);
                            }))
WITH_TWIN(ncclReduceScatter, (BUFFERS, int op, WHERE),
          return collective({Operation::kReduceScatter, in, out, count, type, 0, op}, comm, stream,
                            [&] {
                              return nccl("ncclReduceScatter", in, out, count, type, op, comm,
                                          stream);
                            }))
WITH_TWIN(ncclAllGather, (BUFFERS, WHERE),
          return collective({Operation::kAllGather, in, out, count, type}, comm, stream, [&] {
            return nccl("ncclAllGather", in, out, count, type, comm, stream);
          }))
WITH_TWIN(ncclBroadcast, (BUFFERS, int root, WHERE),
          return collective({Operation::kBroadcast, in, out, count, type, root}, comm, stream, [&] {
            return nccl("ncclBroadcast", in, out, count, type, root, comm, stream);
          }))
WITH_TWIN(ncclAlltoAll, (BUFFERS, WHERE),
          return exchangeShares(Pattern::kAllToAll, in, out, count, type, 0, comm, stream))
WITH_TWIN(ncclGather, (BUFFERS, int root, WHERE),
          return exchangeShares(Pattern::kGather, in, out, count, type, root, comm, stream))
WITH_TWIN(ncclScatter, (BUFFERS, int root, WHERE),
          return exchangeShares(Pattern::kScatter, in, out, count, type, root, comm, stream))

extern "C" {

int ncclBcast(void* buffer, size_t count, int type, int root, WHERE) {
  return ncclBroadcast(buffer, buffer, count, type, root, comm, stream);
}

int ncclSend(const void* in, size_t count, int type, int peer, WHERE) {
  return exchange({Operation::kSend, in, nullptr, count, type, peer}, comm, stream);
}

int ncclRecv(void* out, size_t count, int type, int peer, WHERE) {
  return exchange({Operation::kReceive, nullptr, out, count, type, peer}, comm, stream);
}

int ncclGroupSimulateEnd() { return refuse(__func__); }
int ncclPutSignal() { return refuse(__func__); }
int ncclSignal() { return refuse(__func__); }
int ncclWaitSignal() { return refuse(__func__); }

}  // extern "C"
