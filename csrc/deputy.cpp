#include "deputy.h"

#include <Python.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <future>
#include <mutex>
#include <sstream>
#include <thread>

#include "deadline.h"
#include "exit_timer.h"
#include "flight_records.h"
#include "running_time.h"
#include "signal_mask.h"
#include "thread_sample.h"
#include "watchdog.h"

namespace teardown {
namespace {

constexpr int kTickMilliseconds = 100;
constexpr auto kRecordsPatience = std::chrono::milliseconds(500);
constexpr int kLink = 3, kStatusSocket = 4;  // The deputy's descriptors.

struct State {
  std::mutex mutex;
  Brief brief;
  bool running = false;
  std::atomic<Deadline> due{Deadline::max()};  // Of the next brief.
  std::atomic<bool> hasSaves{false};
  std::atomic<int> link{-1};
};

// Never freed, since the thread may run while the process exits.
State* state = new State;

bool isReadable(int descriptor, int milliseconds = 0) {
  pollfd wanted{descriptor, POLLIN, 0};
  return poll(&wanted, 1, milliseconds) > 0 && !(wanted.revents & POLLNVAL);
}

// On a thread that can be abandoned.
template <typename Work>
auto start(Work work) {
  std::packaged_task<decltype(work())()> task(work);
  auto result = task.get_future();
  std::thread(std::move(task)).detach();
  return result;
}

// A busy machine can delay a brief too. The longer it is overdue, the less proof that takes.
bool isGilHeld(Deadline due) {
  auto patience = std::chrono::milliseconds(secondsBetween(due, Clock::now()) < 1 ? 500 : 100);
  auto taken = start([] {
    if (Py_IsInitialized()) PyGILState_Release(PyGILState_Ensure());
  });
  return taken.wait_for(patience) == std::future_status::timeout;
}

bool hasWork(const Brief& brief, Deadline due) {
  double stalled = std::max(secondsBetween(due, Clock::now()), stillness({}).pending);
  return brief.hasFailed || stalled >= brief.longestStall || backendError() || fatalSignal() ||
         isReadable(brief.statusSocket) || isReadable(brief.storeSocket);
}

std::string stacksOf(int thread) {
  int file = memfd_create("traceback", MFD_CLOEXEC);
  std::string text;
  for (const auto& [library, symbol] : nativeStack(thread, file)) {
    text += "native " + library + " " + symbol + "\n";
  }
  std::string traceback(1 << 16, '\0');
  traceback.resize(std::max<ssize_t>(pread(file, traceback.data(), traceback.size(), 0), 0));
  close(file);
  return text + traceback;
}

std::string answer(const Brief& brief, int question, int argument) {
  if (question == 'B') return brief.text;
  if (question == 'S') return stacksOf(argument);
  if (question == 'X') endProcess(argument, nullptr);
  if (question == 'R') {
    auto records = start([argument] { return allRecords(argument); });
    return records.wait_for(kRecordsPatience) == std::future_status::ready ? records.get() : "";
  }
  auto [nccl, gloo, pending] = stillness({});
  std::ostringstream facts;
  facts.imbue(std::locale::classic());
  facts << nccl << ' ' << gloo << ' ' << pending << ' ' << backendError() << ' ' << fatalSignal()
        << ' ' << state->hasSaves;
  return facts.str();
}

// It inherits this thread's mask, so a launcher's signal to the process group leaves it alive.
pid_t spawn(Brief& brief, int link) {
  std::vector<char*> words;
  for (auto& word : brief.command) words.push_back(word.data());
  words.push_back(nullptr);
  // Copies, since either may have the number that the other is to get.
  int copies[] = {fcntl(link, F_DUPFD_CLOEXEC, 10), fcntl(brief.statusSocket, F_DUPFD_CLOEXEC, 10)};
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, copies[0], kLink);
  if (copies[1] >= 0) posix_spawn_file_actions_adddup2(&actions, copies[1], kStatusSocket);
  pid_t child = 0;
  if (posix_spawn(&child, words[0], &actions, nullptr, words.data(), environ)) child = 0;
  posix_spawn_file_actions_destroy(&actions);
  for (int copy : copies) close(copy);
  return child;
}

// Returns once Python has run again. A deputy that fails is not replaced before then.
void serve(State* own, Brief brief, Deadline due) {
  int ends[2];
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends)) return;
  timeval limit{1, 0};
  for (int option : {SO_RCVTIMEO, SO_SNDTIMEO}) {
    setsockopt(ends[0], SOL_SOCKET, option, &limit, sizeof limit);
  }
  own->link = ends[0];
  pid_t child = spawn(brief, ends[1]);
  close(ends[1]);
  for (bool isAlive = child; keepTime(), own->due.load() == due;) {
    if (!isReadable(isAlive ? ends[0] : -1, kTickMilliseconds)) continue;
    int32_t asked[2];
    isAlive = recv(ends[0], asked, sizeof asked, MSG_WAITALL) == sizeof asked;
    if (!isAlive || own->due.load() != due) continue;
    std::string text = answer(brief, asked[0], asked[1]);
    uint64_t length = text.size();
    text.insert(0, reinterpret_cast<char*>(&length), sizeof length);
    isAlive = send(ends[0], text.data(), text.size(), MSG_NOSIGNAL) == ssize_t(text.size());
  }
  close(own->link.exchange(-1));
  if (child) start([child] { waitpid(child, nullptr, 0); });
}

void watch(State* own) {
  pthread_setname_np(pthread_self(), "nccl-deputy");
  for (;; poll(nullptr, 0, kTickMilliseconds)) {
    std::unique_lock lock(own->mutex);
    Deadline due = own->due;
    if (!(own->running = due != Deadline::max())) return;
    if (Clock::now() < due) continue;
    Brief brief = own->brief;
    lock.unlock();
    keepTime();
    try {
      if (hasWork(brief, due) && isGilHeld(due) && own->due.load() == due) serve(own, brief, due);
    } catch (const std::system_error&) {
      // No thread to spare.
    }
  }
}

}  // namespace

void briefDeputy(const Brief& brief, double seconds) {
  [[maybe_unused]] static int once = pthread_atfork(nullptr, nullptr, [] {
    if (state->link >= 0) close(state->link);
    state = new State;
  });
  std::lock_guard lock(state->mutex);
  state->brief = brief;
  state->due = deadlineAfter(seconds);
  if (!state->running) {
    SignalsBlocked blocked;
    std::thread(watch, state).detach();
    state->running = true;
  }
}

void noteSaves(bool hasSaves) { state->hasSaves = hasSaves; }

void withdrawBrief() { state->due = Deadline::max(); }

}  // namespace teardown
