// Seeded fault schedules for the native teardown, on the fake NCCL.
//
// A schedule tears down one to three communicators, its subjects, while other threads poll them and
// meddle. The program may have finalized, revoked or freed a subject itself. A bystander is a stuck
// communicator on the same device that the teardown does not name, and that holds up every free.
//
//   campaign FIRST COUNT   runs those seeds, and prints a count of each outcome
//   campaign naive         does "destroy, time out, then abort", and prints what the fake saw
#include <dlfcn.h>

#include <atomic>
#include <cstdio>
#include <cstring>
#include <list>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "communicator.h"
#include "fake_nccl.h"

using namespace teardown;
using std::chrono::milliseconds;

namespace {

constexpr int kAtOnce = 24;
constexpr double kTimeout = 0.2;
constexpr double kSlack = 10;  // For a sanitizer on a busy machine.
constexpr int kVersions[] = {21803, 22105, 22602, 23203};
constexpr int kFirstWithRevoke = 22807;

// What the program has done to a subject before the teardown.
enum Prelude { kNothing, kFinalized, kRevoked, kFreedElsewhere, kPreludes };

std::atomic<int> failures{0}, outcomes[4], disowned{0}, preludes[kPreludes], bystanders{0};
std::atomic<long> pollsWhileClosing{0};

void breach(int seed, const char* what) {
  ++failures;
  printf("seed %d: %s\n", seed, what);
}

NcclApi fakeApi(int version) {
  NcclApi api;
  api.version = version;
  api.device = hipApi(dlopen(nullptr, RTLD_NOW));
  api.commInitRankConfig = [](Handle* handle, int size, UniqueId id, int rank, Config* config) {
    FakeId same;
    memcpy(same.bytes, id.bytes, sizeof same.bytes);
    return ncclCommInitRankConfig(handle, size, same, rank, config);
  };
  api.commCuDevice = ncclCommCuDevice;
  api.commUserRank = ncclCommUserRank;
  api.commCount = ncclCommCount;
  api.commGetAsyncError = ncclCommGetAsyncError;
  api.commFinalize = ncclCommFinalize;
  api.commDestroy = ncclCommDestroy;
  api.commAbort = ncclCommAbort;
  api.groupStart = ncclGroupStart;
  api.groupEnd = ncclGroupEnd;
  return api;
}

const NcclApi kApis[] = {fakeApi(kVersions[0]), fakeApi(kVersions[1]), fakeApi(kVersions[2]),
                         fakeApi(kVersions[3])};

struct Subject {
  FakeScript script{};
  void* fake = nullptr;
  std::shared_ptr<Communicator> comm;
  bool created = false, disowned = false, abortAsked = false;
  Prelude prelude = kNothing;
  FakeFreed ownersFree = kNotFreed;

  // Every thread does this before it touches the handle, as the Python layer does.
  void noticeOwnersFree() const {
    if (ownersFree == kNotFreed) return;
    comm->freedElsewhere(ownersFree == kFreedByAbort ? Outcome::aborted : Outcome::destroyed);
  }
};

// A thread that makes the calls behind `status`, from its construction until its destruction.
class Poller {
 public:
  Poller(int seed, const Subject& subject, milliseconds pause)
      : seed_(seed), subject_(subject), pause_(pause), thread_([this] { run(); }) {}
  ~Poller() {
    isOver_ = true;
    thread_.join();
  }

  // Whether a whole poll begins and ends between now and `deadline`.
  bool pollsBy(Deadline deadline) const {
    for (int wanted = polls_ + 2; polls_ < wanted; std::this_thread::sleep_for(pause_)) {
      if (Clock::now() >= deadline) return false;
    }
    return true;
  }

 private:
  void run() {
    for (; !isOver_; ++polls_) {
      if (const char* what = poll()) breach(seed_, what);
      std::this_thread::sleep_for(pause_);
    }
  }

  const char* poll() {
    Communicator& comm = *subject_.comm;
    subject_.noticeOwnersFree();
    bool hadEnded = comm.wait(Clock::now());
    Status before = last_;
    last_ = polls_ % 4 == 3 ? comm.waitReady(Clock::now()) : comm.status();
    comm.isAborted();
    comm.membership();
    pollsWhileClosing += last_.phase == Phase::closing;
    if (last_.phase < before.phase) return "a phase went backwards";
    if (isError(before.error) && last_.error != before.error) return "an error was forgotten";
    if (hadEnded && last_.phase != Phase::closed) return "not closed after its teardown";
    if (last_.phase != Phase::closed) return nullptr;
    return comm.result().outcome == Outcome::abandoned ? "closed without an outcome" : nullptr;
  }

  const int seed_;
  const Subject& subject_;
  const milliseconds pause_;
  Status last_{Phase::initializing, kSuccess};
  std::atomic<int> polls_{0};
  std::atomic<bool> isOver_{false};
  std::thread thread_;
};

class Schedule {
 public:
  explicit Schedule(int seed) : seed_(seed), random_(seed), api_(kApis[below(4)]) {}

  void run() {
    subjects_.resize(1 + below(3));
    for (Subject& subject : subjects_) prepare(subject);
    for (Subject& subject : subjects_) playPrelude(subject);
    if (below(8) == 0) addBystander();
    for (Subject& subject : subjects_) startPollers(subject);
    std::vector<std::thread> meddlers;
    for (Subject& subject : subjects_) meddle(subject, meddlers);
    for (Subject& subject : subjects_) use(subject, meddlers);

    grace_ = below(3) * 0.06;
    Deadline deadline = deadlineAfter(kTimeout);
    for (Subject& subject : subjects_) request(subject);
    for (Subject& subject : subjects_) subject.comm->wait(deadline);
    expect(secondsBetween(deadline, Clock::now()) < kSlack, "the wait outlasted its deadline");
    for (Subject& subject : subjects_) checkAtDeadline(subject);
    // The calls that hang are still hanging, so a poll that waits for one cannot end.
    for (Poller& poller : pollers_) expect(poller.pollsBy(deadlineAfter(kSlack)), "a poll blocked");
    for (std::thread& meddler : meddlers) meddler.join();
    if (bystander_.comm) abortBystander();
    for (Subject& subject : subjects_) fakeRelease(subject.fake);
    for (Subject& subject : subjects_) checkAtEnd(subject);
    if (bystander_.comm) checkAtEnd(bystander_);
  }

 private:
  int below(int bound) { return static_cast<int>(random_() % bound); }

  void expect(bool holds, const char* what) {
    if (!holds) breach(seed_, what);
  }

  void prepare(Subject& subject) {
    FakeScript& script = subject.script;
    script = {api_.version, seed_,         below(2),     below(2), below(5) ? 0 : 6,
              below(150),   1 + below(40), 1 + below(5), {}};
    for (int& fault : script.faults) {
      fault = callsWork_ || below(5) ? kWorks : 1 + below(3);
      hangs_ |= fault == kHangs;
      faultless_ &= fault == kWorks;
    }
    faultless_ &= !script.stuck && !script.asyncError;
    subject.fake = fakeCreate(&script);
    subject.created = below(3) == 0;
    if (subject.created) {
      InitArguments init{{}, 0, 1, script.blocking != 0};
      memcpy(init.id.bytes, &subject.fake, sizeof subject.fake);
      subject.comm = Communicator::create(api_, init, seed_);
    } else {
      subject.comm = Communicator::adopt(api_, subject.fake, seed_);
    }
    subject.disowned = below(20) == 0;
  }

  void playPrelude(Subject& subject) {
    if (subject.created || subject.disowned || below(2)) return;
    const FakeScript& script = subject.script;
    int choice = below(4);
    if (choice == 0) {
      subject.prelude = kFreedElsewhere;
      subject.ownersFree = script.stuck || below(2) ? kFreedByAbort : kFreedByDestroy;
      subject.abortAsked = subject.ownersFree == kFreedByAbort;
      fakeProgramFrees(subject.fake, subject.ownersFree);
    } else if (choice != 1 && api_.version >= kFirstWithRevoke) {
      subject.prelude = kRevoked;
      fakeProgramRevokes(subject.fake);
    } else if (!(script.blocking && script.stuck)) {
      subject.prelude = kFinalized;
      fakeProgramFinalizes(subject.fake);
      // Old NCCL cannot abort under another thread's call, and this one does not end.
      hangs_ |= script.stuck && !api_.abortsFromAnyThread();
    }
    ++preludes[subject.prelude];
  }

  void addBystander() {
    bystander_.script = {api_.version, seed_, below(2), true, 0, 0, 0, 0, {}};
    bystander_.fake = fakeCreate(&bystander_.script);
    fakeHoldFrees(bystander_.fake);
    bystander_.comm = Communicator::adopt(api_, bystander_.fake, seed_);
    faultless_ = false;
    startPollers(bystander_);
    ++bystanders;
  }

  void abortBystander() {
    Communicator& comm = *bystander_.comm;
    bool isUntouched = comm.status().phase == Phase::ready && !comm.isAborted();
    expect(isUntouched && fakeFreed(bystander_.fake) == kNotFreed, "a bystander was torn down");
    comm.requestAbort(true);
    if (hangs_ || groupCallFails()) return;
    for (const Subject& subject : subjects_) {
      bool ends = subject.disowned || subject.comm->wait(deadlineAfter(kSlack));
      expect(ends, "stuck although the bystander was aborted");
    }
  }

  void startPollers(const Subject& subject) {
    for (int count = subject.disowned ? 0 : below(3); count > 0; --count) {
      pollers_.emplace_back(seed_, subject, milliseconds(1 + below(8)));
    }
  }

  // Other threads poll, abort, and tear down a second time, each at a moment of its own.
  void meddle(Subject& subject, std::vector<std::thread>& threads) {
    for (int count = subject.disowned ? 0 : below(4); count > 0; --count) {
      int action = below(4);
      subject.abortAsked |= action == 0;
      threads.emplace_back([&subject, action, pause = milliseconds(below(150))] {
        Communicator* comm = subject.comm.get();
        subject.noticeOwnersFree();
        Deadline until = Clock::now() + pause;
        for (; Clock::now() < until; std::this_thread::sleep_for(milliseconds(2))) {
          if (action >= 2) comm->status();
        }
        if (action == 0) comm->requestAbort(true);
        if (action == 1) comm->requestDestroy(deadlineAfter(2 * kSlack), true);
        if (action <= 1) comm->disown();  // What collecting the Python object does.
      });
    }
  }

  // A thread that makes calls of its own on the handle, as the block of abort_after does.
  void use(Subject& subject, std::vector<std::thread>& threads) {
    if (subject.created || subject.disowned || !api_.abortsInTwoPhases() || below(3)) return;
    threads.emplace_back([&subject, calls = below(60)] {
      Communicator* comm = subject.comm.get();
      subject.noticeOwnersFree();
      if (!comm->beginUse(pthread_self())) return;
      for (int call = 0; call < calls; ++call) {
        int device = 0;
        ncclCommCuDevice(subject.fake, &device);
        std::this_thread::sleep_for(milliseconds(2));
      }
      comm->endUse(pthread_self());
    });
  }

  void request(Subject& subject) {
    if (subject.disowned) return expect(subject.comm->disown(), "an open handle was not disowned");
    subject.noticeOwnersFree();
    if (below(4) == 0) {
      subject.abortAsked = true;
      return subject.comm->requestAbort(true);
    }
    subject.comm->requestDestroy(deadlineAfter(faultless_ ? kSlack : grace_), true);
  }

  void checkAtDeadline(const Subject& subject) {
    if (subject.disowned) return;
    if (!hangs_ && !groupCallFails() && !bystander_.comm) {
      expect(subject.comm->wait(deadlineAfter(kSlack)), "stuck although no call hangs");
    }
    Result result = subject.comm->result();
    ++outcomes[static_cast<int>(result.outcome)];
    if (result.outcome != Outcome::abandoned) checkTruth(subject, result);
    bool hadWork = subject.script.stuck && subject.prelude != kRevoked;
    if (result.outcome == Outcome::destroyed) expect(!hadWork, "work was discarded");
    if (faultless_ && !subject.abortAsked) {
      expect(result.outcome == Outcome::destroyed, "a healthy communicator was not destroyed");
    }
  }

  // Without a group there is no safe way to release a blocked Finalize.
  bool groupCallFails() const { return subjects_[0].script.faults[kGroupStart] == kFails; }

  void checkAtEnd(const Subject& subject) {
    if (subject.disowned) {
      ++disowned;
      expect(fakeFreed(subject.fake) == kNotFreed, "a disowned handle was freed");
    } else {
      expect(subject.comm->wait(deadlineAfter(kSlack)), "stuck after every call had returned");
      checkTruth(subject, subject.comm->result());
    }
    if (const char* violation = fakeViolation(subject.fake)) expect(false, violation);
  }

  void checkTruth(const Subject& subject, const Result& result) {
    bool neverMade = subject.created && subject.script.faults[kInit] == kFails;
    int expected = result.outcome == Outcome::destroyed               ? kFreedByDestroy
                   : result.outcome == Outcome::aborted && !neverMade ? kFreedByAbort
                                                                      : kNotFreed;
    int freed = fakeFreed(subject.fake);
    // Destroy refuses one that has kept the refusal of a second Finalize, or has another error.
    // Its work has ended, so the Abort that frees it counts as a destroy.
    const FakeScript& script = subject.script;
    bool wasFinalized = subject.prelude == kFinalized || subject.prelude == kRevoked;
    bool mayHaveError = !script.blocking || script.asyncError;
    if (wasFinalized && mayHaveError && expected == kFreedByDestroy && freed == kFreedByAbort)
      return;
    expect(freed == expected, "the result is not what happened");
  }

  int seed_;
  std::mt19937 random_;
  const NcclApi& api_;
  const bool callsWork_ = below(6) == 0;  // Or few schedules would have a healthy teardown.
  std::vector<Subject> subjects_;
  Subject bystander_;
  std::list<Poller> pollers_;
  double grace_ = 0;
  bool hangs_ = false, faultless_ = true;
};

int naive() {
  FakeScript script{23203, 0, true, true, 0, 0, 0, 0, {}};
  void* comm = fakeCreate(&script);
  std::thread destroyer([comm] { hipSetDevice(0), ncclCommDestroy(comm); });
  std::this_thread::sleep_for(milliseconds(500));
  hipSetDevice(0);
  ncclCommAbort(comm);
  destroyer.join();
  const char* violation = fakeViolation(comm);
  puts(violation ? violation : "nothing");
  return violation != nullptr;
}

}  // namespace

int main(int, char** arguments) {
  if (arguments[1] == std::string("naive")) return naive();
  int first = std::stoi(arguments[1]), count = std::stoi(arguments[2]);
  std::atomic<int> next{first};
  std::vector<std::thread> runners;
  for (int i = 0; i < kAtOnce; ++i) {
    runners.emplace_back([&] {
      for (int seed; (seed = next++) < first + count;) Schedule(seed).run();
    });
  }
  for (std::thread& runner : runners) runner.join();
  if (Communicator::unfinished() != 0)
    breach(first, "in this run, a teardown counts as unfinished");
  printf("schedules=%d destroyed=%d aborted=%d abandoned=%d failed=%d disowned=%d\n", count,
         outcomes[0].load(), outcomes[1].load(), outcomes[2].load(), outcomes[3].load(),
         disowned.load());
  printf("finalized=%d revoked=%d freed_elsewhere=%d bystanders=%d polls_while_closing=%ld\n",
         preludes[kFinalized].load(), preludes[kRevoked].load(), preludes[kFreedElsewhere].load(),
         bystanders.load(), pollsWhileClosing.load());
  printf("breaches=%d\n", failures.load());
  return failures != 0;
}
