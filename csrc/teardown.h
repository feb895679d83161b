// The ladder from graceful destroy to abort. This is the only code that frees a handle.
#pragma once

#include <memory>
#include <optional>
#include <thread>

#include "communicator.h"

namespace teardown {

// One detached thread for the whole life of a communicator. It holds no Python object.
//
// Init, Finalize and Abort are issued from this thread because, up to NCCL 2.26, a non-blocking
// call keeps its state in the storage of the thread that issued it. A worker may block for ever:
// callers wait for the Communicator, under their own deadline, and never for the thread.
class Worker {
 public:
  static void start(std::shared_ptr<Communicator> comm, std::optional<InitArguments> init);

 private:
  using Lock = Communicator::Lock;
  // Empty while the graceful path holds; otherwise why it does not.
  using Escalation = std::optional<Reason>;

  explicit Worker(std::shared_ptr<Communicator> comm);
  void run(const std::optional<InitArguments>& init);
  void initialize(const InitArguments& init);
  bool awaitRequest();
  void tearDown();

  Escalation awaitUsers();
  Escalation awaitSuccess();
  Escalation awaitIdleDevice();
  Escalation finalize();
  void rescueFinalize();
  void awaitForeignCall();

  void destroy();
  void destroyFinalized();
  void abort(Reason reason);
  bool abortUnderUsers(Reason reason);
  void finishAbort(int result, Reason reason);
  void finishFree(Outcome outcome, Reason reason);
  Handle claim(const char* call);
  template <typename... Arguments>
  int free(Stage stage, int (*function)(Arguments...), Arguments... arguments) const;

  Escalation escalation() const;
  Handle enter(const char* call);
  int observe(int state);
  int poll();
  template <typename Work>
  std::thread helper(Work work) const;

  const std::shared_ptr<Communicator> comm_;
  const NcclApi& api_;
  bool wasFinalized_ = false;  // By the program, before this teardown.
  bool issuedCall_ = false;    // Whether a call in progress can be this thread's.
  // Shared with the rescuer, under the communicator's lock.
  bool finalizeReturned_ = false;
  bool rescued_ = false;
};

}  // namespace teardown
