#include "fake_nccl.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstring>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

namespace {

using Clock = std::chrono::steady_clock;
using Lock = std::unique_lock<std::mutex>;
using std::chrono::milliseconds;

constexpr int kInternalError = 3;
constexpr int kInvalidArgument = 4;
constexpr int kInProgress = 7;

struct Comm {
  FakeScript script;
  Clock::time_point born = Clock::now();
  std::mutex mutex;
  std::condition_variable changed;
  bool released = false, flag = false, freeEntered = false, finalizeCalled = false;
  bool finalizedByProgram = false;  // With ncclCommFinalize or ncclCommRevoke.
  bool holdsFrees = false;
  int refusal = 0;  // A non-blocking communicator keeps it as its error.
  int inside = 0, pollers = 0, freed = kNotFreed;
  Clock::time_point busyUntil;  // Of a non-blocking init, or of the program's call.
  std::thread::id issuer;       // Of the last non-blocking call.
  const char* violation = nullptr;

  void require(bool rule, const char* breach) {
    if (!rule && !violation) violation = breach;
  }
  bool workPending() const { return script.stuck && !flag; }
  int state() const {
    if (script.asyncError && Clock::now() >= born + milliseconds(script.errorAfterMs)) {
      return script.asyncError;
    }
    if (refusal) return refusal;
    bool finalizing = (finalizeCalled || finalizedByProgram) && !script.blocking && workPending();
    return finalizing || Clock::now() < busyUntil ? kInProgress : 0;
  }
  // Plays the call's fault, and returns what the call must return.
  int play(FakeCall call, Lock& lock) {
    switch (script.faults[call]) {
      case kLate:
        changed.wait_for(lock, milliseconds(script.lateMs), [&] { return released; });
        return 0;
      case kHangs:
        changed.wait(lock, [&] { return released; });
        return 0;
      default:
        return script.faults[call] == kFails ? script.failure : 0;
    }
  }
  void awaitWork(Lock& lock) {
    changed.wait(lock, [&] { return !workPending(); });
  }
  void finalizeForProgram() {
    finalizedByProgram = true;
    if (!script.blocking) busyUntil = Clock::now() + milliseconds(script.lateMs);
  }
  // Whether a poll would show that the program's own call is in progress.
  bool showsProgramsCall() const {
    return finalizedByProgram && state() == kInProgress && script.faults[kPoll] != kFails;
  }
};

std::mutex registryMutex;
auto& byDevice = *new std::multimap<int, Comm*>;

thread_local int boundDevice = -1;
thread_local int groupDepth = 0;
thread_local Comm* queuedAbort = nullptr;

std::vector<Comm*> onDevice(int device) {
  Lock registry(registryMutex);
  std::vector<Comm*> found;
  auto [entry, end] = byDevice.equal_range(device);
  for (; entry != end; ++entry) found.push_back(entry->second);
  return found;
}

// One call on a communicator, from entry to return.
struct Entry {
  Comm& comm;
  Lock lock;
  explicit Entry(void* handle) : comm(*static_cast<Comm*>(handle)), lock(comm.mutex) {
    comm.require(!comm.freeEntered, "used after a free was entered");
    ++comm.inside;
  }
  ~Entry() { --comm.inside; }
  void requireBound() {
    comm.require(boundDevice == comm.script.device, "called from a thread on another device");
  }
  void beginFree() {
    requireBound();
    comm.require(comm.inside == 1, "freed while another thread was inside");
    comm.freeEntered = true;
  }
  void finishFree(FakeFreed how) {
    lock.unlock();
    for (Comm* other : onDevice(boundDevice)) {
      Lock others(other->mutex);
      if (other->holdsFrees) other->awaitWork(others);
    }
    lock.lock();
    comm.freed = how;
  }
  int freeAborted() {
    beginFree();
    if (int error = comm.play(kAbort, lock)) return error;
    finishFree(kFreedByAbort);
    return 0;
  }
};

// The group calls name no communicator, so they take the script of the device's first one.
int playGroupCall(FakeCall call) {
  Lock registry(registryMutex);
  auto first = byDevice.lower_bound(boundDevice);
  if (first == byDevice.end()) return 0;
  Comm& comm = *first->second;
  registry.unlock();
  Lock lock(comm.mutex);
  return comm.play(call, lock);
}

}  // namespace

void* fakeCreate(const FakeScript* script) {
  auto* comm = new Comm;
  comm->script = *script;
  std::lock_guard lock(registryMutex);
  byDevice.emplace(script->device, comm);
  return comm;
}

void fakeRelease(void* handle) {
  auto& comm = *static_cast<Comm*>(handle);
  std::lock_guard lock(comm.mutex);
  comm.released = true;
  comm.script.stuck = false;
  comm.changed.notify_all();
}

int fakeFreed(void* handle) {
  std::lock_guard lock(static_cast<Comm*>(handle)->mutex);
  return static_cast<Comm*>(handle)->freed;
}

const char* fakeViolation(void* handle) {
  std::lock_guard lock(static_cast<Comm*>(handle)->mutex);
  return static_cast<Comm*>(handle)->violation;
}

void fakeProgramFinalizes(void* handle) { Entry(handle).comm.finalizeForProgram(); }

void fakeProgramRevokes(void* handle) {
  Entry entry(handle);
  entry.comm.script.stuck = false;
  entry.comm.changed.notify_all();
  entry.comm.finalizeForProgram();
}

void fakeProgramFrees(void* handle, FakeFreed how) {
  Entry entry(handle);
  entry.comm.freeEntered = true;
  entry.comm.freed = how;
  entry.comm.flag = true;
  entry.comm.changed.notify_all();
}

void fakeHoldFrees(void* handle) { Entry(handle).comm.holdsFrees = true; }

#ifndef FAKE_VERSION
#define FAKE_VERSION 22105
#endif

int ncclGetVersion(int* version) { return *version = FAKE_VERSION, 0; }
int ncclGetUniqueId(FakeId* id) { return *id = {}, 0; }

int ncclCommInitRankConfig(void** handle, int, FakeId id, int, void*) {
  void* prepared = nullptr;
  memcpy(&prepared, id.bytes, sizeof prepared);
  Entry entry(prepared);
  entry.requireBound();
  if (int error = entry.comm.play(kInit, entry.lock)) return error;
  *handle = prepared;
  if (entry.comm.script.blocking) return 0;
  entry.comm.busyUntil = Clock::now() + milliseconds(entry.comm.script.lateMs);
  entry.comm.issuer = std::this_thread::get_id();
  return kInProgress;
}

int ncclCommCuDevice(void* handle, int* device) {
  Entry entry(handle);
  *device = entry.comm.script.device;
  return entry.comm.state();
}

int ncclCommUserRank(void* handle, int* rank) { return *rank = 0, Entry(handle).comm.state(); }
int ncclCommCount(void* handle, int* count) { return *count = 1, Entry(handle).comm.state(); }

int ncclCommGetAsyncError(void* handle, int* error) {
  Entry entry(handle);
  entry.comm.require(++entry.comm.pollers == 1, "polled by two threads at once");
  // Only a worker's poll hangs: the real call cannot, and status() makes it on the caller's thread.
  bool plays = entry.comm.script.faults[kPoll] != kHangs || boundDevice == entry.comm.script.device;
  int result = plays ? entry.comm.play(kPoll, entry.lock) : 0;
  --entry.comm.pollers;
  *error = entry.comm.state();
  return result;
}

int ncclCommFinalize(void* handle) {
  Entry entry(handle);
  Comm& comm = entry.comm;
  entry.requireBound();
  comm.require(!comm.finalizeCalled, "finalized twice");
  comm.require(comm.state() != kInProgress, "finalized while a call was in progress");
  if (int error = comm.play(kFinalize, entry.lock)) {
    return error == kInvalidArgument ? kInternalError : error;
  }
  comm.finalizeCalled = true;
  if (comm.finalizedByProgram) {  // NCCL cannot be asked beforehand, so one try breaks no rule.
    if (!comm.script.blocking) comm.refusal = kInvalidArgument;
    return kInvalidArgument;
  }
  if (!comm.script.blocking) return comm.issuer = std::this_thread::get_id(), kInProgress;
  comm.awaitWork(entry.lock);
  return 0;
}

int ncclCommDestroy(void* handle) {
  Entry entry(handle);
  Comm& comm = entry.comm;
  entry.beginFree();
  int error = comm.play(kDestroy, entry.lock);
  bool halfFreed =
      error == 1 || (error && error != kInvalidArgument && comm.script.version < 22600);
  if (halfFreed) return error;
  if (!error && comm.state()) error = comm.state() == kInProgress ? kInvalidArgument : comm.state();
  if (error) {  // A refusal frees nothing, and leaves the thread's group open.
    comm.freeEntered = false;
    comm.issuer = {};
    ++groupDepth;
    return error;
  }
  comm.awaitWork(entry.lock);
  entry.finishFree(kFreedByDestroy);
  return 0;
}

int ncclCommAbort(void* handle) {
  Entry entry(handle);
  Comm& comm = entry.comm;
  bool foreign = comm.issuer != std::thread::id() && comm.issuer != std::this_thread::get_id();
  foreign |= comm.showsProgramsCall();
  comm.require(comm.script.version >= 21900 || !foreign, "aborted from another thread on 2.18");
  comm.require(!comm.flag, "aborted twice");
  comm.flag = true;
  comm.changed.notify_all();
  if (groupDepth == 0 || comm.script.version < 22200) return entry.freeAborted();
  queuedAbort = &comm;
  return 0;
}

int ncclGroupStart() {
  if (int error = playGroupCall(kGroupStart)) return error;
  ++groupDepth;
  return 0;
}

int ncclGroupEnd() {
  Comm* comm = --groupDepth == 0 ? queuedAbort : nullptr;
  if (!comm) return 0;
  queuedAbort = nullptr;
  if (int error = playGroupCall(kGroupEnd)) return error;
  return Entry(comm).freeAborted();
}

int hipGetDeviceCount(int* count) { return *count = 1 << 30, 0; }
int hipGetDevice(int* device) { return *device = boundDevice, 0; }
int hipSetDevice(int device) { return boundDevice = device, 0; }
int hipMemGetInfo(size_t*, size_t*) { return 0; }

int hipDeviceSynchronize() {
  for (Comm* comm : onDevice(boundDevice)) {
    Lock lock(comm->mutex);
    comm->awaitWork(lock);
  }
  return 0;
}
