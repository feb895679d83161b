#include "proxy_waker.h"

#if defined(__x86_64__)

#include <fcntl.h>
#include <link.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdint>
#include <cstdio>

#include "proc_entries.h"
#include "thread_sample.h"

namespace teardown {
namespace {

constexpr int kProxyPollMilliseconds = 500;
// The versions that sleep in this poll and on which waking has been stressed.
constexpr int kFirstVersion = 22000;
constexpr int kLastVersion = 23299;

struct Range {
  uintptr_t begin = 0, end = 0;
  bool holds(uintptr_t address) const { return begin <= address && address < end; }
};

class File {
 public:
  explicit File(const std::string& path) : descriptor_(open(path.c_str(), O_RDONLY | O_CLOEXEC)) {}
  File(const File&) = delete;
  ~File() {
    if (descriptor_ >= 0) close(descriptor_);
  }
  bool read(void* into, size_t size, uintptr_t offset = 0) const {
    return pread(descriptor_, into, size, static_cast<off_t>(offset)) > 0;
  }

 private:
  int descriptor_;
};

// SIGURG is ignored by default, so one that outlives this handler is harmless.
void timeOutEarly(int, siginfo_t* info, void* context) {
  greg_t* registers = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
  bool fromUs = info->si_code == SI_TKILL && info->si_pid == getpid();
  // The syscall instruction copies its return address to RCX.
  bool afterSyscall = registers[REG_RCX] == registers[REG_RIP];
  if (fromUs && afterSyscall && registers[REG_RAX] == -EINTR &&
      static_cast<int>(registers[REG_RDX]) == kProxyPollMilliseconds) {
    registers[REG_RAX] = 0;
  }
}

// The executable segment that holds `function`.
Range codeAround(uintptr_t function) {
  Range code{function, 0};
  dl_iterate_phdr(
      [](dl_phdr_info* object, size_t, void* data) {
        auto& found = *static_cast<Range*>(data);
        for (int i = 0; i < object->dlpi_phnum; ++i) {
          const auto& segment = object->dlpi_phdr[i];
          uintptr_t begin = object->dlpi_addr + segment.p_vaddr;
          Range range{begin, begin + segment.p_memsz};
          if (segment.p_type != PT_LOAD || !range.holds(found.begin)) continue;
          found = range;
          return 1;
        }
        return 0;
      },
      &code);
  return code;
}

// Whether `thread` is blocked in a 500 ms poll() that was called from `code`.
bool sleepsInProxyPoll(int thread, const File& memory, Range code) {
  char text[256] = {};
  if (!File("/proc/self/task/" + std::to_string(thread) + "/syscall").read(text, sizeof text - 1)) {
    return false;
  }
  long call = -1;
  unsigned long timeout = 0, stack = 0;
  if (sscanf(text, "%ld %*x %*x %lx %*x %*x %*x %lx", &call, &timeout, &stack) != 3) return false;
  if (call != SYS_poll || static_cast<int>(timeout) != kProxyPollMilliseconds) return false;
  uintptr_t frame[12] = {};  // Reaches past libc's frames to poll's return address.
  return memory.read(frame, sizeof frame, stack) &&
         std::any_of(std::begin(frame), std::end(frame),
                     [&](uintptr_t word) { return code.holds(word); });
}

}  // namespace

std::string whyProxiesCannotWake(const NcclApi& api) {
  if (api.rccl || api.version < kFirstVersion || api.version > kLastVersion) {
    return "it needs NCCL 2.20 to 2.32";
  }
  if (!urgentSignalIsFree()) return "the program handles SIGURG itself";
  char byte = 0;
  if (!File("/proc/self/syscall").read(&byte, 1)) return "/proc/self/syscall cannot be read";
  return {};
}

int wakeProxies(const NcclApi& api) {
  if (!claimUrgentSignal(timeOutEarly)) return 0;

  Range code = codeAround(reinterpret_cast<uintptr_t>(api.commAbort));
  File memory("/proc/self/mem");
  int woken = 0;
  for (int thread : procEntries("/proc/self/task")) {
    if (!sleepsInProxyPoll(thread, memory, code)) continue;
    woken += syscall(SYS_tgkill, getpid(), thread, SIGURG) == 0;
  }
  return woken;
}

}  // namespace teardown

#else

namespace teardown {

std::string whyProxiesCannotWake(const NcclApi&) { return "it needs x86-64"; }
int wakeProxies(const NcclApi&) { return 0; }

}  // namespace teardown

#endif
