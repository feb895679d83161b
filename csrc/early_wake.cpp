#include "early_wake.h"

#include <poll.h>
#include <pthread.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <chrono>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <system_error>
#include <utility>
#include <vector>

#include "doorbell.h"
#include "import_table.h"

namespace teardown {

// One loaded copy of NCCL. The wrappers use only its atomics and its doorbell, and take no lock.
struct NcclCopy {
  Doorbell doorbell;
  std::atomic<int> teardowns{0};
  std::atomic<uint64_t> teardownsBegun{0};
  std::atomic<int64_t> lastBegunMs{0};
  std::atomic<int> pollingThreads{0};
  std::atomic<uint64_t> polls{0};
  std::atomic<uint64_t> endedEarly{0};
  bool redirected = false;
  std::string failure;  // Of the last attempt to prepare it.
};

namespace {

constexpr int kProxyTimeoutMs = 500;
// During a teardown, a poll lasts 1 ms, and one more for every so many threads that are polling.
constexpr int kThreadsPerMs = 8;
// As the teardown goes on, a poll grows to this part of its age, up to kLongTeardownMs.
constexpr int kAgePerMs = 16;
constexpr int kLongTeardownMs = 50;
// Each needs a function of its own. A copy of NCCL usually takes one, and at most four.
constexpr size_t kMostRedirects = 32;

using Poll = int (*)(pollfd*, nfds_t, int);
// What _FORTIFY_SOURCE calls instead. The last argument is the array's size in bytes.
using CheckedPoll = int (*)(pollfd*, nfds_t, int, size_t);

// One import that leads to a wrapper. It is filled in before that, and never changes afterwards.
struct Redirect {
  NcclCopy* copy;
  ImportTable::Slot slot;
  void* previous;
  void* wrapper;
  bool checked;

  int callPrevious(pollfd* descriptors, nfds_t count, int timeout) const {
    if (!checked) return reinterpret_cast<Poll>(previous)(descriptors, count, timeout);
    size_t size = count * sizeof *descriptors;
    return reinterpret_cast<CheckedPoll>(previous)(descriptors, count, timeout, size);
  }
};

Redirect redirects[kMostRedirects];

int64_t nowMs() {
  auto now = std::chrono::steady_clock::now().time_since_epoch();
  return std::chrono::duration_cast<std::chrono::milliseconds>(now).count();
}

// The threads of communicators that stay open cannot be told from the others. So all threads
// together wake about 8,000 times a second at most, and 1,000 times once a teardown drags on.
int shortTimeoutMs(const NcclCopy& copy) {
  int threads = copy.pollingThreads;
  int64_t shortest = 1 + threads / kThreadsPerMs;
  int64_t longest = std::max(kLongTeardownMs, threads);
  int64_t age = nowMs() - copy.lastBegunMs;
  int64_t timeout = std::clamp(age / kAgePerMs, shortest, longest);
  return static_cast<int>(std::min<int64_t>(timeout, kProxyTimeoutMs));
}

int pollBriefly(const Redirect& redirect, pollfd* descriptors, nfds_t count) {
  int ready = redirect.callPrevious(descriptors, count, shortTimeoutMs(*redirect.copy));
  if (ready == 0) ++redirect.copy->endedEarly;
  return ready;
}

// Waits the whole time, unless a teardown begins. `begun` is how many had begun before.
int pollWithDoorbell(const Redirect& redirect, pollfd* descriptors, nfds_t count, uint64_t begun) {
  NcclCopy& copy = *redirect.copy;
  int doorbell = copy.doorbell.descriptor();
  std::unique_ptr<pollfd[]> all(new (std::nothrow) pollfd[count + 1]);
  if (doorbell < 0 || !all) return redirect.callPrevious(descriptors, count, kProxyTimeoutMs);

  std::copy_n(descriptors, count, all.get());
  all[count] = {doorbell, POLLIN, 0};
  int64_t endMs = nowMs() + kProxyTimeoutMs;
  int ready = redirect.callPrevious(all.get(), count + 1, kProxyTimeoutMs);
  if (ready < 0 && errno == EINTR) return ready;
  if (ready >= 0) {
    std::copy_n(all.get(), count, descriptors);
    if (all[count].revents == 0) return ready;
    if (ready > 1) return ready - 1;
    if (copy.teardownsBegun != begun) {
      ++copy.endedEarly;
      return 0;
    }
  }
  // The program has closed the doorbell meanwhile, or one more descriptor was one too many.
  int restMs = static_cast<int>(std::max<int64_t>(endMs - nowMs(), 0));
  return redirect.callPrevious(descriptors, count, restMs);
}

int pollForProxy(const Redirect& redirect, pollfd* descriptors, nfds_t count) {
  NcclCopy& copy = *redirect.copy;
  ++copy.polls;
  ++copy.pollingThreads;
  // Read in the opposite order to EarlyWake's writes, so that no teardown is missed.
  uint64_t begun = copy.teardownsBegun;
  int ready = copy.teardowns > 0 ? pollBriefly(redirect, descriptors, count)
                                 : pollWithDoorbell(redirect, descriptors, count, begun);
  --copy.pollingThreads;
  return ready;
}

template <size_t index>
int wrappedPoll(pollfd* descriptors, nfds_t count, int timeout) {
  const Redirect& redirect = redirects[index];
  if (timeout == kProxyTimeoutMs) return pollForProxy(redirect, descriptors, count);
  return redirect.callPrevious(descriptors, count, timeout);
}

template <size_t index>
int wrappedCheckedPoll(pollfd* descriptors, nfds_t count, int timeout, size_t size) {
  if (count <= size / sizeof *descriptors) return wrappedPoll<index>(descriptors, count, timeout);
  // It is for the previous function to report the overflow.
  auto previous = reinterpret_cast<CheckedPoll>(redirects[index].previous);
  return previous(descriptors, count, timeout, size);
}

template <size_t... indices>
void* wrapperAt(size_t index, bool checked, std::index_sequence<indices...>) {
  constexpr std::array<Poll, kMostRedirects> kPlain{wrappedPoll<indices>...};
  constexpr std::array<CheckedPoll, kMostRedirects> kChecked{wrappedCheckedPoll<indices>...};
  if (checked) return reinterpret_cast<void*>(kChecked[index]);
  return reinterpret_cast<void*>(kPlain[index]);
}

struct Registry {
  std::mutex mutex;  // Guards all below, and what a NcclCopy does not keep in atomics.
  // By the address of a function, since several NcclApis can lead to one copy.
  std::map<const void*, NcclCopy> copies;
  size_t redirectCount = 0;
  unsigned forks = 0;
};

Registry& registry();

// The threads that were polling or tearing down are not in the child.
void startAfreshInChild() {
  ++registry().forks;
  for (auto& [function, copy] : registry().copies) {
    copy.teardowns = 0;
    copy.pollingThreads = 0;
  }
  registry().mutex.unlock();
}

Registry& registry() {
  static Registry* instance = [] {
    auto* made = new Registry;
    pthread_atfork([] { registry().mutex.lock(); }, [] { registry().mutex.unlock(); },
                   startAfreshInChild);
    return made;
  }();
  return *instance;
}

// Not one of the calls on a communicator, which profilers and the simulated device wrap.
const void* functionOf(const NcclApi& api) {
  return reinterpret_cast<const void*>(api.getUniqueId);
}

// Null unless somebody has tried to prepare it. The caller holds the lock.
NcclCopy* copyOf(const NcclApi& api) {
  auto found = registry().copies.find(functionOf(api));
  return found == registry().copies.end() ? nullptr : &found->second;
}

// A wheel's repair tool adds a hash, as in libnccl-1a2b3c4d.so.2. libnccl-net.so is a plugin.
bool isNameOfNccl(const std::string& name) {
  if (name.rfind("libnccl", 0) != 0 && name.rfind("librccl", 0) != 0) return false;
  size_t next = strlen("libnccl");
  if (name[next] == '-') next = name.find_first_not_of("0123456789abcdef", next + 1);
  return next != std::string::npos && name.compare(next, 3, ".so") == 0;
}

// The redirects to make, without their copy and wrapper. Throws std::runtime_error if there are
// none. It takes the dynamic linker's lock, so the caller must not hold ours.
std::vector<Redirect> importsOfPoll(const NcclApi& api) {
  std::optional<ImportTable> table = ImportTable::around(functionOf(api));
  if (!table) throw std::runtime_error("NCCL's code is in no loaded library");
  if (!isNameOfNccl(table->name())) {
    std::string host = table->name().empty() ? "the program" : table->name();
    throw std::runtime_error("NCCL is linked statically into " + host +
                             ", whose other calls of poll must stay as they are");
  }
  std::vector<Redirect> imports;
  for (auto [symbol, checked] : {std::pair("poll", false), std::pair("__poll_chk", true)}) {
    for (ImportTable::Slot slot : table->slotsOf(symbol)) {
      void* target = table->targetOf(slot, symbol);
      if (target) imports.push_back({nullptr, slot, target, nullptr, checked});
    }
  }
  if (imports.empty()) throw std::runtime_error("no import of poll was found in " + table->name());
  return imports;
}

// The caller of this and the next two holds the lock.
bool isRedirected(ImportTable::Slot slot) {
  auto end = redirects + registry().redirectCount;
  return std::any_of(redirects, end, [&](const Redirect& one) { return one.slot == slot; });
}

void redirectImports(NcclCopy& copy, const std::vector<Redirect>& imports) {
  for (Redirect redirect : imports) {
    if (isRedirected(redirect.slot)) continue;
    size_t index = registry().redirectCount;
    if (index == kMostRedirects) throw std::runtime_error("too many copies of NCCL are loaded");
    redirect.copy = &copy;
    redirect.wrapper =
        wrapperAt(index, redirect.checked, std::make_index_sequence<kMostRedirects>());
    redirects[index] = redirect;
    overwrite(redirect.slot, redirect.wrapper);
    ++registry().redirectCount;
  }
  copy.redirected = true;
}

// A thread that was in the middle of lazy binding has put the previous function back. Anything else
// in the slot is somebody's later hook, which calls our wrapper and is left alone.
void restoreRedirects(const NcclCopy& copy) {
  for (size_t index = 0; index < registry().redirectCount; ++index) {
    const Redirect& redirect = redirects[index];
    if (redirect.copy != &copy) continue;
    if (__atomic_load_n(redirect.slot, __ATOMIC_ACQUIRE) != redirect.previous) continue;
    overwrite(redirect.slot, redirect.wrapper);
  }
}

bool isRedirected(const NcclApi& api) {
  std::lock_guard lock(registry().mutex);
  NcclCopy* copy = copyOf(api);
  return copy && copy->redirected;
}

}  // namespace

std::string prepareEarlyWake(const NcclApi& api) {
  std::vector<Redirect> imports;
  try {
    if (!isRedirected(api)) imports = importsOfPoll(api);
  } catch (const std::runtime_error& error) {
    return error.what();
  }

  std::lock_guard lock(registry().mutex);
  NcclCopy& copy = registry().copies[functionOf(api)];
  copy.failure.clear();
  try {
    if (!copy.doorbell.open()) {
      throw std::system_error(errno, std::generic_category(), "no timerfd can be made");
    }
    redirectImports(copy, imports);
    restoreRedirects(copy);
  } catch (const std::runtime_error& error) {
    copy.failure = error.what();
  }
  return copy.failure;
}

std::string whyNoEarlyWake(const NcclApi& api) {
  try {
    importsOfPoll(api);
  } catch (const std::runtime_error& error) {
    return error.what();
  }
  std::lock_guard lock(registry().mutex);
  NcclCopy* copy = copyOf(api);
  return copy ? copy->failure : "";
}

EarlyWake::EarlyWake(const NcclApi& api, bool enabled) {
  if (!enabled) return;
  std::lock_guard lock(registry().mutex);
  NcclCopy* copy = copyOf(api);
  if (!copy || !copy->redirected) return;
  copy_ = copy;
  forks_ = registry().forks;
  copy->lastBegunMs = nowMs();
  ++copy->teardowns;
  ++copy->teardownsBegun;
  copy->doorbell.ring();
}

void EarlyWake::end() {
  if (!copy_) return;
  std::lock_guard lock(registry().mutex);
  NcclCopy* copy = std::exchange(copy_, nullptr);
  if (forks_ != registry().forks) return;
  if (copy->teardowns == 1) copy->doorbell.silence();
  --copy->teardowns;
}

EarlyWakeCounts earlyWakeCounts(const NcclApi& api) {
  std::lock_guard lock(registry().mutex);
  NcclCopy* copy = copyOf(api);
  if (!copy) return {};
  return {copy->teardowns, copy->polls, copy->endedEarly};
}

}  // namespace teardown
