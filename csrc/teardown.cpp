#include "teardown.h"

#include <pthread.h>

#include <system_error>
#include <utility>

#include "early_wake.h"
#include "signal_mask.h"

namespace teardown {
namespace {

// A Finalize that has not returned after this many ticks is taken to be a blocking one. Ticks are
// counted, not timed, so that a process that was stopped meanwhile draws no wrong conclusion.
constexpr int kBlockingTicks = 10;
constexpr auto kTick = std::chrono::milliseconds(10);

// An unbound thread would make NCCL create a context on device 0.
class DeviceScope {
 public:
  DeviceScope(const DeviceApi& api, int device)
      : api_(api), device_(device), bound_(api.bind(device)) {}
  DeviceScope(const DeviceScope&) = delete;
  ~DeviceScope() {
    if (bound_) api_.unbind(device_);
  }
  bool bound() const { return bound_; }

 private:
  const DeviceApi& api_;
  int device_;
  bool bound_;
};

}  // namespace

Worker::Worker(std::shared_ptr<Communicator> comm) : comm_(std::move(comm)), api_(comm_->api_) {}

void Worker::start(std::shared_ptr<Communicator> comm, std::optional<InitArguments> init) {
  SignalsBlocked blocked;
  std::thread([comm = std::move(comm), init] {
    pthread_setname_np(pthread_self(), "nccl-teardown");
    Worker(comm).run(init);
  }).detach();
}

// Runs `work` on a new thread bound to the device. Not joinable if the system has no thread left.
template <typename Work>
std::thread Worker::helper(Work work) const {
  try {
    return std::thread([driver = api_.device, device = comm_->device_, work] {
      DeviceScope scope(*driver, device);
      work();
    });
  } catch (const std::system_error&) {
    return {};
  }
}

// Makes a call that frees, and so joins NCCL's proxy threads. `wake_` is fixed before any is made.
template <typename... Arguments>
int Worker::free(Stage stage, int (*function)(Arguments...), Arguments... arguments) const {
  Lock lock = comm_->lock();
  comm_->beginStage(stage);
  lock.unlock();
  EarlyWake wake(api_, comm_->wake_);
  return function(arguments...);
}

void Worker::run(const std::optional<InitArguments>& init) {
  DeviceScope scope(*api_.device, comm_->device_);
  if (init && scope.bound()) {
    initialize(*init);
  } else if (init) {
    observe(kCudaError);
  }
  if (awaitRequest()) tearDown();
}

void Worker::initialize(const InitArguments& init) {
  Config config;
  config.blocking = init.blocking;
  Handle handle = nullptr;
  enter("ncclCommInitRankConfig");
  issuedCall_ = true;
  int state = observe(api_.commInitRankConfig(&handle, init.size, init.id, init.rank, &config));
  comm_->publish(handle);
  if (!handle) return;

  for (Backoff backoff; state == kInProgress; state = poll()) {
    Lock lock = comm_->lock();
    auto wanted = [&] { return comm_->disowned_ || comm_->phase_ == Phase::closing; };
    if (comm_->changed_.wait_until(lock, backoff.next(), wanted)) return;
  }
  if (state != kSuccess) return;
  int device = 0;
  api_.commCuDevice(handle, &device);  // Before 2.26 this, and not a poll, reaps the init job.
  Lock lock = comm_->lock();
  comm_->workerInitializes_ = false;
  comm_->observe(kSuccess);
}

// False if the handle was disowned instead. A thread whose init is unfinished then stays, because
// NCCL may still be using its storage.
bool Worker::awaitRequest() {
  Lock lock = comm_->lock();
  comm_->changed_.wait(lock, [&] {
    if (comm_->disowned_) return !comm_->workerInitializes_ || !comm_->handle_;
    return comm_->phase_ == Phase::closing && !comm_->polling_;
  });
  comm_->workerHasLeft_ = comm_->disowned_;
  return !comm_->disowned_;
}

void Worker::tearDown() {
  Lock lock = comm_->lock();
  bool allocated = comm_->handle_ != nullptr;
  bool abortRequested = comm_->abortRequested_;
  lock.unlock();
  if (!allocated) return comm_->finish(Outcome::aborted, Reason::ncclError);
  if (abortRequested) return abort(Reason::requested);

  Escalation why = awaitUsers();
  if (!why) why = awaitSuccess();
  if (!why) why = finalize();
  if (rescued_) return;
  if (wasFinalized_) return destroyFinalized();
  if (!why) why = awaitSuccess();
  why ? abort(*why) : destroy();
}

Worker::Escalation Worker::awaitUsers() {
  Lock lock = comm_->lock();
  comm_->changed_.wait_until(lock, comm_->graceEnd_,
                             [&] { return comm_->users_.empty() || comm_->abortRequested_; });
  return comm_->users_.empty() ? std::nullopt : escalation();
}

// Polls until no call is in progress.
Worker::Escalation Worker::awaitSuccess() {
  for (Backoff backoff;;) {
    int state = poll();
    if (state == kSuccess) return std::nullopt;
    Lock lock = comm_->lock();
    if (Escalation why = escalation()) return why;
    comm_->changed_.wait_until(lock, std::min(backoff.next(), comm_->graceEnd_));
  }
}

// Where a blocked Finalize cannot be rescued, does its waiting outside NCCL.
Worker::Escalation Worker::awaitIdleDevice() {
  auto idle = std::make_shared<std::optional<bool>>();  // Under the communicator's lock.
  std::thread waiter = helper([comm = comm_, idle] {
    bool success = comm->api_.device->synchronize();
    Lock lock = comm->lock();
    *idle = success;
    comm->changed_.notify_all();
  });
  if (!waiter.joinable()) return Reason::callFailed;
  waiter.detach();

  for (Backoff backoff;; poll()) {
    Lock lock = comm_->lock();
    comm_->changed_.wait_until(lock, std::min(backoff.next(), comm_->graceEnd_),
                               [&] { return *idle || comm_->abortRequested_; });
    if (*idle && !**idle) comm_->observe(kCudaError);
    if (Escalation why = escalation()) return why;
    if (*idle) return std::nullopt;
  }
}

Worker::Escalation Worker::finalize() {
  Lock lock = comm_->lock();
  if (Escalation why = escalation()) return why;
  bool mayBlock = !comm_->nonBlocking_;
  Handle handle = comm_->handle_;  // Read before the rescuer can claim it.
  comm_->beginStage(kFinalizing);
  lock.unlock();

  std::thread rescuer;
  if (mayBlock && api_.abortsInTwoPhases()) rescuer = helper([this] { rescueFinalize(); });
  if (mayBlock && !rescuer.joinable()) {
    if (Escalation why = awaitIdleDevice()) return why;
  }

  issuedCall_ = true;
  enter("ncclCommFinalize");
  int result = api_.commFinalize(handle);
  lock.lock();
  finalizeReturned_ = true;
  // The last poll found no call in progress, so only a second Finalize can be refused like this.
  wasFinalized_ = result == kInvalidArgument;
  if (!rescued_ && !wasFinalized_) comm_->observe(result);
  comm_->changed_.notify_all();
  lock.unlock();
  if (rescuer.joinable()) rescuer.join();  // It may be inside NCCL with the handle.
  return isError(result) ? Escalation(Reason::ncclError) : std::nullopt;
}

// Runs beside a Finalize that may block. Inside a group, Abort only raises the flag that releases
// Finalize; the free happens in GroupEnd, so that is held back until Finalize is out of the handle.
void Worker::rescueFinalize() {
  auto returned = [&] { return finalizeReturned_; };
  Lock lock = comm_->lock();
  for (int tick = 0; tick < kBlockingTicks; ++tick) {
    if (comm_->changed_.wait_for(lock, kTick, returned)) return;
  }
  Escalation why;
  for (Backoff backoff; !(why = escalation());) {
    comm_->changed_.wait_until(lock, std::min(backoff.next(), comm_->graceEnd_));
    if (returned()) return;
    lock.unlock();
    int state = api_.poll(comm_->handle_);  // Only this thread can change it now.
    lock.lock();
    comm_->observe(state);
    if (returned()) return;
  }
  rescued_ = comm_->escalated_ = true;
  lock.unlock();

  bool grouped = !isError(api_.groupStart());
  int result = grouped ? api_.commAbort(claim("ncclCommFinalize")) : kSuccess;
  lock.lock();
  comm_->changed_.wait(lock, returned);
  lock.unlock();
  if (!grouped) return abort(*why);
  enter("ncclCommAbort");
  int freed = free(kAborting, api_.groupEnd);
  finishAbort(isError(result) ? result : freed, *why);
}

// Old NCCL would free the communicator under a call that another thread has in progress.
void Worker::awaitForeignCall() {
  for (Backoff backoff; poll() == kInProgress;) std::this_thread::sleep_until(backoff.next());
}

void Worker::destroy() {
  Handle handle = claim("ncclCommDestroy");
  int result = free(kDestroying, api_.commDestroy, handle);
  if (!isError(result)) return finishFree(Outcome::destroyed, Reason::requested);
  observe(result);
  if (!api_.destroyWasRefused(result)) return comm_->finish(Outcome::failed, Reason::callFailed);

  // The refusal left this thread's NCCL group open, so an Abort from here would never free.
  enter("ncclCommAbort");
  std::thread aborter = helper(
      [this, handle] { finishAbort(free(kAborting, api_.commAbort, handle), Reason::ncclError); });
  if (!aborter.joinable()) return comm_->finish(Outcome::failed, Reason::callFailed);
  aborter.join();
}

// The program has called ncclCommFinalize or ncclCommRevoke, so no work is left. NCCL cannot be
// asked about that beforehand, and a non-blocking communicator keeps the refusal of our Finalize as
// its error. Destroy refuses such a one, and Abort frees it with nothing to discard.
void Worker::destroyFinalized() {
  if (api_.poll(enter("ncclCommGetAsyncError")) == kSuccess) return destroy();
  int result = free(kAborting, api_.commAbort, claim("ncclCommAbort"));
  if (!isError(result)) return finishFree(Outcome::destroyed, Reason::requested);
  finishAbort(result, Reason::callFailed);
}

// Raises the flag now, and frees once no thread uses the handle. False if it has done nothing.
bool Worker::abortUnderUsers(Reason reason) {
  auto unused = [&] { return comm_->users_.empty(); };
  Lock lock = comm_->lock();
  comm_->escalated_ = true;
  if (unused() || !api_.abortsInTwoPhases()) return false;
  lock.unlock();
  bool grouped = !isError(api_.groupStart());
  int result = grouped ? api_.commAbort(claim("ncclCommAbort")) : kSuccess;
  enter("a wait for the block that uses it");
  lock.lock();
  comm_->changed_.wait(lock, unused);
  lock.unlock();
  if (!grouped) return false;
  enter("ncclCommAbort");
  int freed = free(kAborting, api_.groupEnd);
  finishAbort(isError(result) ? result : freed, reason);
  return true;
}

void Worker::abort(Reason reason) {
  if (abortUnderUsers(reason)) return;
  if (!api_.abortsFromAnyThread() && !issuedCall_) awaitForeignCall();
  finishAbort(free(kAborting, api_.commAbort, claim("ncclCommAbort")), reason);
}

void Worker::finishAbort(int result, Reason reason) {
  if (!isError(result)) return finishFree(Outcome::aborted, reason);
  observe(result);
  comm_->finish(Outcome::failed, Reason::callFailed);
}

// NCCL only logs the frees that fail on a dead context, and returns success.
void Worker::finishFree(Outcome outcome, Reason reason) {
  if (!api_.device->isDead()) return comm_->finish(outcome, reason);
  enter("the CUDA context");
  observe(kCudaError);
  comm_->finish(Outcome::failed, Reason::callFailed);
}

// Takes the handle away for good: the caller is about to free it.
Handle Worker::claim(const char* call) {
  Lock lock = comm_->lock();
  comm_->call_ = call;
  return std::exchange(comm_->handle_, nullptr);
}

// The caller holds the lock.
Worker::Escalation Worker::escalation() const {
  if (comm_->abortRequested_) return Reason::requested;
  if (isError(comm_->state_)) return Reason::ncclError;
  if (Clock::now() >= comm_->graceEnd_) return Reason::graceExpired;
  return std::nullopt;
}

// Records the call that a report names if it never returns.
Handle Worker::enter(const char* call) {
  Lock lock = comm_->lock();
  comm_->call_ = call;
  return comm_->handle_;
}

int Worker::observe(int state) {
  Lock lock = comm_->lock();
  comm_->observe(state);
  return comm_->state_;
}

int Worker::poll() { return observe(api_.poll(enter("ncclCommGetAsyncError"))); }

}  // namespace teardown
