#include "communicator.h"

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstdint>
#include <map>
#include <stdexcept>
#include <thread>

#include "teardown.h"

namespace teardown {
namespace {

constexpr const char* kInherited =
    "this communicator was inherited across a fork; only the process that made it may use it";

// A non-blocking call takes some tens of microseconds, which is less than the shortest sleep.
constexpr auto kSpin = std::chrono::milliseconds(1);

// Who owns which handle. An entry goes when its handle is freed, since addresses are reused.
struct Registry {
  std::mutex mutex;
  std::map<Handle, std::shared_ptr<Communicator>> owners;
  std::atomic<unsigned> forks{0};
  std::atomic<int> unfinished{0};
};

Registry& registry() {
  static Registry* instance = [] {
    pthread_atfork([] { registry().mutex.lock(); }, [] { registry().mutex.unlock(); },
                   [] {
                     ++registry().forks;
                     registry().unfinished = 0;
                     registry().mutex.unlock();
                   });
    return new Registry;
  }();
  return *instance;
}

std::shared_ptr<Communicator> ownerOf(Handle handle) {
  std::lock_guard lock(registry().mutex);
  auto found = registry().owners.find(handle);
  return found == registry().owners.end() ? nullptr : found->second;
}

void forget(const Communicator* owner) {
  std::lock_guard lock(registry().mutex);
  auto& owners = registry().owners;
  auto found = std::find_if(owners.begin(), owners.end(),
                            [&](auto& entry) { return entry.second.get() == owner; });
  if (found != owners.end()) owners.erase(found);
}

void refuseOwned(const Communicator* owner) {
  if (!owner) return;
  if (owner->inherited()) throw std::runtime_error(kInherited);
  throw std::invalid_argument("this handle is already adopted");
}

// Catches what would crash inside NCCL. A wrong pointer into live memory cannot be told.
void checkPointer(Handle handle) {
  if (!handle) throw std::invalid_argument("the handle is null");
  auto address = reinterpret_cast<uintptr_t>(handle);
  auto* page = reinterpret_cast<void*>(address - address % getpagesize());
  if (address % alignof(void*) != 0 || (msync(page, 1, MS_ASYNC) != 0 && errno == ENOMEM)) {
    throw std::invalid_argument("the handle does not point to a communicator in this process");
  }
}

const DeviceApi& driverOf(const NcclApi& api) {
  if (!api.device) throw std::runtime_error("no CUDA driver: libcuda.so.1 cannot be loaded");
  return *api.device;
}

void checkDevice(const NcclApi& api, int device) {
  int count = driverOf(api).count();
  if (device < 0 || device >= count) {
    throw std::invalid_argument("device " + std::to_string(device) +
                                " does not exist: " + std::to_string(count) +
                                " are usable in this process. Pass the local rank, and check "
                                "CUDA_VISIBLE_DEVICES");
  }
}

// NCCL refuses to tell, and logs that, unless `state` is success.
std::optional<Membership> membershipOf(const NcclApi& api, Handle handle, int state) {
  Membership found{};
  bool told = state == kSuccess && api.commUserRank(handle, &found.rank) == kSuccess &&
              api.commCount(handle, &found.size) == kSuccess;
  return told ? std::optional(found) : std::nullopt;
}

}  // namespace

Communicator::Communicator(const NcclApi& api, int device)
    : api_(api), device_(device), forks_(registry().forks) {}

std::shared_ptr<Communicator> Communicator::adopt(const NcclApi& api, Handle handle,
                                                  std::optional<int> device) {
  checkPointer(handle);
  refuseOwned(ownerOf(handle).get());
  if (!driverOf(api).usable()) {
    throw std::runtime_error(
        "the GPU driver is not running in this process: was the handle inherited across a fork?");
  }
  if (device) checkDevice(api, *device);

  int state = api.poll(handle);
  // An errored or busy communicator does not tell its device.
  int known = -1;
  if (state != kSuccess || api.commCuDevice(handle, &known) != kSuccess) {
    known = device ? *device : api.device->current();
  }
  if (known < 0) {
    throw std::invalid_argument("NCCL does not tell this communicator's device (result " +
                                std::to_string(state) + "); pass device=");
  }
  if (device && *device != known) {
    throw std::invalid_argument("this communicator is on device " + std::to_string(known) +
                                ", not " + std::to_string(*device));
  }

  std::shared_ptr<Communicator> self(new Communicator(api, known));
  self->handle_ = handle;
  self->membership_ = membershipOf(api, handle, state);
  self->observe(state);
  {
    std::lock_guard lock(registry().mutex);
    auto [entry, added] = registry().owners.emplace(handle, self);
    if (!added) refuseOwned(entry->second.get());
  }
  try {
    Worker::start(self, std::nullopt);
  } catch (...) {
    forget(self.get());
    throw;
  }
  return self;
}

std::shared_ptr<Communicator> Communicator::create(const NcclApi& api, const InitArguments& init,
                                                   std::optional<int> device) {
  if (!device) device = std::max(driverOf(api).current(), 0);  // As CUDA does if none is set.
  checkDevice(api, *device);
  std::shared_ptr<Communicator> self(new Communicator(api, *device));
  self->membership_ = {init.rank, init.size};
  self->workerInitializes_ = true;
  Worker::start(self, init);
  return self;
}

int Communicator::asyncError(const NcclApi& api, Handle handle) {
  if (auto owner = ownerOf(handle)) return owner->status().error;
  checkPointer(handle);
  return api.poll(handle);
}

int Communicator::unfinished() { return registry().unfinished; }

bool Communicator::inherited() const { return forks_ != registry().forks; }

Communicator::Lock Communicator::lock() {
  if (inherited()) throw std::runtime_error(kInherited);
  return Lock(mutex_);
}

Status Communicator::status() {
  Lock held = lock();
  if (phase_ < Phase::closing && handle_ && !workerInitializes_ && !polling_) {
    polling_ = true;
    Handle handle = handle_;
    std::optional<Membership> membership = membership_;
    held.unlock();
    int state = api_.poll(handle);
    if (!membership) membership = membershipOf(api_, handle, state);
    held.lock();
    membership_ = membership;
    polling_ = false;
    observe(state);
    if (phase_ == Phase::closing) changed_.notify_all();
  }
  return {phase_, state_};
}

Status Communicator::waitReady(Deadline deadline) {
  Deadline spinEnd = Clock::now() + kSpin;
  for (Backoff backoff;;) {
    Status now = status();
    bool isBusy = now.error == kInProgress || now.phase == Phase::initializing;
    if (!isBusy || isError(now.error) || now.phase >= Phase::closing) return now;
    if (Clock::now() >= deadline) return now;
    if (Clock::now() < spinEnd) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::min(backoff.next(), deadline) - Clock::now());
    }
  }
}

std::optional<Membership> Communicator::membership() {
  Lock held = lock();
  return membership_;
}

Handle Communicator::handle() {
  Lock held = lock();
  if (phase_ >= Phase::closing) throw std::runtime_error("its teardown has begun");
  if (phase_ != Phase::ready) throw std::runtime_error("it is not ready; call wait_ready() first");
  return handle_;
}

bool Communicator::beginUse(pthread_t user) {
  Lock held = lock();
  if (phase_ >= Phase::closing) return false;
  users_.insert(user);
  return true;
}

void Communicator::endUse(pthread_t user) {
  Lock held = lock();
  if (auto found = users_.find(user); found != users_.end()) users_.erase(found);
  if (phase_ == Phase::closing) changed_.notify_all();
}

bool Communicator::isAborted() {
  Lock held = lock();
  if (phase_ == Phase::closed) return result_.outcome != Outcome::destroyed;
  return abortRequested_ || escalated_;
}

double Communicator::inProgressFor() {
  Lock held = lock();
  return state_ == kInProgress ? secondsBetween(inProgressSince_, Clock::now()) : 0;
}

bool Communicator::synchronize() const {
  if (!api_.device->bind(device_)) return false;
  bool success = api_.device->synchronize();
  api_.device->unbind(device_);
  return success;
}

void Communicator::requestDestroy(Deadline graceEnd, bool wake) {
  Lock held = lock();
  graceEnd_ = std::min(graceEnd_, graceEnd);
  beginClosing(wake);
}

void Communicator::requestAbort(bool wake) {
  Lock held = lock();
  abortRequested_ = true;
  beginClosing(wake);
}

bool Communicator::wait(Deadline deadline) {
  Lock held = lock();
  auto isClosed = [&] { return phase_ == Phase::closed; };
  // A wait that is due at once would still sleep for the kernel's timer slack.
  return Clock::now() >= deadline ? isClosed() : changed_.wait_until(held, deadline, isClosed);
}

Result Communicator::result() {
  Lock held = lock();
  if (phase_ == Phase::closed) return result_;
  beginStage(stage_);
  double seconds = secondsBetween(began_, Clock::now());
  return {Outcome::abandoned, Reason::deadline, state_, call_, seconds, stages_};
}

bool Communicator::disown() {
  if (inherited()) return false;
  {
    Lock held = lock();
    if (phase_ >= Phase::closing || disowned_) return false;
    disowned_ = true;
    changed_.notify_all();
  }
  forget(this);
  return true;
}

void Communicator::freedElsewhere(Outcome outcome) {
  if (inherited()) return;
  {
    // In one step, or a second caller could return while the handle still looks open.
    Lock held = lock();
    if (phase_ >= Phase::closing || disowned_) return;
    disowned_ = true;
    handle_ = nullptr;
    if (state_ == kInvalidArgument) state_ = kSuccess;  // A poll has met that free.
    result_ = {outcome, Reason::requested, kSuccess, "its owner", 0, {}};
    phase_ = Phase::closed;
    changed_.notify_all();
  }
  forget(this);
}

// The caller holds the lock. Adds the time so far to the stage that is under way.
void Communicator::beginStage(Stage stage) {
  auto now = Clock::now();
  if (stage_ != kNoStage) stages_[stage_] += secondsBetween(stageBegan_, now);
  stage_ = stage;
  stageBegan_ = now;
}

// The caller holds the lock.
void Communicator::beginClosing(bool wake) {
  users_.erase(pthread_self());
  if (phase_ < Phase::closing) {
    if (disowned_) ownAgain();
    phase_ = Phase::closing;
    began_ = Clock::now();
    wake_ = wake;
    ++registry().unfinished;
  }
  changed_.notify_all();
}

// The caller holds the lock. A garbage collector runs finalizers in any order, so the one that
// disowns a handle can come before the program's, which frees it.
void Communicator::ownAgain() {
  if (handle_) {
    std::lock_guard guard(registry().mutex);
    auto [entry, added] = registry().owners.emplace(handle_, shared_from_this());
    if (!added && entry->second.get() != this) refuseOwned(entry->second.get());
  }
  if (workerHasLeft_) Worker::start(shared_from_this(), std::nullopt);
  workerHasLeft_ = false;
  disowned_ = false;
}

// The caller holds the lock. The first error is kept: later ones are usually its echo.
void Communicator::observe(int state) {
  if (state == kInProgress) nonBlocking_ = true;
  if (state == kInProgress && state_ != kInProgress) inProgressSince_ = Clock::now();
  if (!isError(state_)) state_ = state;
  if (state_ == kSuccess && phase_ == Phase::initializing && !workerInitializes_) {
    phase_ = Phase::ready;
  }
}

void Communicator::publish(Handle handle) {
  Lock held = lock();
  handle_ = handle;
  if (!handle || disowned_) return;
  std::lock_guard guard(registry().mutex);
  // Replaces an owner whose free has returned the address but is not recorded yet.
  registry().owners[handle] = shared_from_this();
}

void Communicator::finish(Outcome outcome, Reason reason) {
  if (outcome != Outcome::failed) forget(this);  // A failed handle must never be adopted again.
  --registry().unfinished;
  Lock held = lock();
  if (state_ == kInProgress) state_ = kSuccess;
  beginStage(kNoStage);
  result_ = {outcome, reason, state_, call_, secondsBetween(began_, Clock::now()), stages_};
  phase_ = Phase::closed;
  changed_.notify_all();
}

}  // namespace teardown
