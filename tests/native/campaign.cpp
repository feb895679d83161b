// Seeded fault schedules for the native teardown, on the fake NCCL.
//
//   campaign FIRST COUNT   runs those seeds, and prints a count of each outcome
//   campaign naive         does "destroy, time out, then abort", and prints what the fake saw
#include <dlfcn.h>

#include <atomic>
#include <cstdio>
#include <cstring>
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

std::atomic<int> failures{0}, outcomes[4], disowned{0};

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
};

class Schedule {
 public:
  explicit Schedule(int seed) : seed_(seed), random_(seed), api_(kApis[below(4)]) {}

  void run() {
    subjects_.resize(1 + below(3));
    for (Subject& subject : subjects_) prepare(subject);
    std::vector<std::thread> meddlers;
    for (Subject& subject : subjects_) meddle(subject, meddlers);
    for (Subject& subject : subjects_) use(subject, meddlers);

    grace_ = below(3) * 0.06;
    Deadline deadline = deadlineAfter(kTimeout);
    for (Subject& subject : subjects_) request(subject);
    for (Subject& subject : subjects_) subject.comm->wait(deadline);
    expect(secondsBetween(deadline, Clock::now()) < kSlack, "the wait outlasted its deadline");
    for (Subject& subject : subjects_) checkAtDeadline(subject);
    for (std::thread& meddler : meddlers) meddler.join();
    for (Subject& subject : subjects_) fakeRelease(subject.fake);
    for (Subject& subject : subjects_) checkAtEnd(subject);
  }

 private:
  int below(int bound) { return static_cast<int>(random_() % bound); }

  void expect(bool holds, const char* breach) {
    if (holds) return;
    ++failures;
    printf("seed %d: %s\n", seed_, breach);
  }

  void prepare(Subject& subject) {
    FakeScript& script = subject.script;
    script = {api_.version, seed_,         below(2),     below(2), below(5) ? 0 : 6,
              below(150),   1 + below(40), 1 + below(5), {}};
    for (int& fault : script.faults) {
      fault = below(5) ? kWorks : 1 + below(3);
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
  }

  // Other threads poll, abort, and tear down a second time, each at a moment of its own.
  void meddle(Subject& subject, std::vector<std::thread>& threads) {
    subject.disowned = below(20) == 0;
    for (int count = subject.disowned ? 0 : below(4); count > 0; --count) {
      int action = below(4);
      subject.abortAsked |= action == 0;
      threads.emplace_back([comm = subject.comm, action, pause = milliseconds(below(150))] {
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
    threads.emplace_back([comm = subject.comm, fake = subject.fake, calls = below(60)] {
      if (!comm->beginUse(pthread_self())) return;
      for (int call = 0; call < calls; ++call) {
        int device = 0;
        ncclCommCuDevice(fake, &device);
        std::this_thread::sleep_for(milliseconds(2));
      }
      comm->endUse(pthread_self());
    });
  }

  void request(Subject& subject) {
    if (subject.disowned) return expect(subject.comm->disown(), "an open handle was not disowned");
    if (below(4) == 0) {
      subject.abortAsked = true;
      return subject.comm->requestAbort(true);
    }
    subject.comm->requestDestroy(deadlineAfter(faultless_ ? kSlack : grace_), true);
  }

  void checkAtDeadline(const Subject& subject) {
    if (subject.disowned) return;
    if (!hangs_ && !groupCallFails()) {
      expect(subject.comm->wait(deadlineAfter(kSlack)), "stuck although no call hangs");
    }
    Result result = subject.comm->result();
    ++outcomes[static_cast<int>(result.outcome)];
    if (result.outcome != Outcome::abandoned) checkTruth(subject, result);
    if (result.outcome == Outcome::destroyed) expect(!subject.script.stuck, "work was discarded");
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
    expect(fakeFreed(subject.fake) == expected, "the result is not what happened");
  }

  int seed_;
  std::mt19937 random_;
  const NcclApi& api_;
  std::vector<Subject> subjects_;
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
  printf("schedules=%d destroyed=%d aborted=%d abandoned=%d failed=%d disowned=%d breaches=%d\n",
         count, outcomes[0].load(), outcomes[1].load(), outcomes[2].load(), outcomes[3].load(),
         disowned.load(), failures.load());
  return failures != 0;
}
