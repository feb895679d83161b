// Ownership and status of one ncclComm_t.
#pragma once

#include <pthread.h>

#include <array>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <set>

#include "deadline.h"
#include "nccl_api.h"

namespace teardown {

enum class Phase { initializing, ready, closing, closed };
enum class Outcome { destroyed, aborted, abandoned, failed };
enum class Reason { requested, ncclError, graceExpired, deadline, callFailed };

// NCCL's calls whose time a result gives. Finalize counts until the polls say that it has ended.
enum Stage { kFinalizing, kDestroying, kAborting, kNoStage };
using StageSeconds = std::array<double, kNoStage>;  // Zero for a call that was not made.

struct Status {
  Phase phase;
  int error;
};

struct Result {
  Outcome outcome;
  Reason reason;
  int error;
  const char* call;  // The call that is stuck or that failed. Static storage.
  double seconds;    // From the first request to the end, or to now.
  StageSeconds stages;
};

struct Membership {
  int rank;
  int size;
};

struct InitArguments {
  UniqueId id;
  int rank;
  int size;
  bool blocking;
};

// Owns a handle, together with one detached worker that does everything that can block.
//
// Any thread may call any method. Only the waits block, and only until their deadline. The
// destructor calls nothing: a handle that nobody asked to free stays allocated. In the child of a
// fork every method but inherited() and disown() throws std::runtime_error.
class Communicator : public std::enable_shared_from_this<Communicator> {
 public:
  // Both throw std::invalid_argument for bad input, and then own nothing. With no `device`, they
  // take the handle's, or else the calling thread's.
  static std::shared_ptr<Communicator> adopt(const NcclApi& api, Handle handle,
                                             std::optional<int> device);
  static std::shared_ptr<Communicator> create(const NcclApi& api, const InitArguments& init,
                                              std::optional<int> device);
  // The state of a handle that stays the caller's. Asks the owner if there is one.
  static int asyncError(const NcclApi& api, Handle handle);
  // How many teardowns have begun and not ended in this process.
  static int unfinished();

  Status status();
  // Polls until the init and any non-blocking call have ended, well or not, or until `deadline`.
  Status waitReady(Deadline deadline);
  int device() const { return device_; }
  // Empty for an adopted handle until status() has found it neither busy nor in error.
  std::optional<Membership> membership();
  // Throws std::runtime_error unless the phase is `ready`.
  Handle handle();
  // Says that the thread `user` may be inside a call on the handle, so that no free begins until
  // the matching endUse(), or until that thread asks for the teardown itself. An abort still stops
  // the work at once. Where NCCL has no two-phase abort, it also frees at once. False, and nothing
  // to end, once the teardown has begun.
  bool beginUse(pthread_t user);
  void endUse(pthread_t user);
  // Whether its work has been discarded, or is about to be. Makes no call to NCCL.
  bool isAborted();
  // The seconds since a poll first found the init or a non-blocking call unfinished.
  double inProgressFor();
  // Waits, without a limit, for all work on its device. False after a device error.
  bool synchronize() const;
  // Puts the calling thread on its device, for good.
  bool bindThread() const { return api_.device->bind(device_); }
  // Starts the graceful path, which turns into an abort at `graceEnd`. The earliest one holds.
  // The first request's `wake` says whether the free holds an EarlyWake.
  void requestDestroy(Deadline graceEnd, bool wake);
  // Starts an abort, or escalates a destroy that is still in its graceful wait.
  void requestAbort(bool wake);
  // Whether the teardown ended by `deadline`.
  bool wait(Deadline deadline);
  // How the teardown ended, or `abandoned` while it has not.
  Result result();
  // Gives up an open handle without freeing it. Returns whether there was one. A later request
  // takes it back, unless somebody else has adopted it.
  bool disown();
  // Records that somebody else has freed an open handle, which is then never touched again.
  void freedElsewhere(Outcome outcome);
  bool inherited() const;

 private:
  friend class Worker;
  using Lock = std::unique_lock<std::mutex>;

  Communicator(const NcclApi& api, int device);
  Lock lock();
  void beginClosing(bool wake);
  void ownAgain();
  void observe(int state);
  void publish(Handle handle);
  void beginStage(Stage stage);
  void finish(Outcome outcome, Reason reason);

  const NcclApi& api_;
  const int device_;
  const unsigned forks_;

  // Guards all below. Never held across an NCCL call.
  std::mutex mutex_;
  std::condition_variable changed_;
  // Exchanged for null by the one thread that goes on to free it.
  Handle handle_ = nullptr;
  // Set while status() is inside NCCL. ncclCommGetAsyncError takes one caller at a time, so
  // nobody else may enter meanwhile; once the phase is `closing` it is never set again.
  bool polling_ = false;
  std::optional<Membership> membership_;
  std::multiset<pthread_t> users_;
  bool workerInitializes_ = false;  // While set, only the worker calls NCCL.
  bool nonBlocking_ = false;        // Proven by an ncclInProgress; it cannot be queried.
  bool abortRequested_ = false;
  bool wake_ = false;
  bool escalated_ = false;  // Whether the worker has turned to an abort.
  bool disowned_ = false;
  bool workerHasLeft_ = false;  // Because it was disowned.
  Phase phase_ = Phase::initializing;
  int state_ = kInProgress;
  Clock::time_point inProgressSince_ = Clock::now();
  const char* call_ = "ncclCommGetAsyncError";
  Deadline graceEnd_ = Deadline::max();
  Clock::time_point began_;
  Stage stage_ = kNoStage;
  Clock::time_point stageBegan_;
  StageSeconds stages_{};
  Result result_{};
};

}  // namespace teardown
