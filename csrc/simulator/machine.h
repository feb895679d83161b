// Eight CUDA devices made of host memory and threads. See docs/contributors/simulator.md.
//
// The entry points restate CUDA's ABI with plain types, so no CUDA header is needed. An entry point
// leaves out the trailing parameters that it ignores, which the C calling convention allows.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

namespace simulator {

constexpr int kDevices = 8;
constexpr int kFirstBus = 0xa0;
constexpr int kCudaVersion = 13000;
constexpr char kDeviceName[] = "Simulated device";
constexpr size_t kDeviceMemory = size_t{16} << 30;

// The runtime and the driver agree on these codes.
enum Error : int {
  kOk = 0,
  kInvalidValue = 1,
  kOutOfMemory = 2,
  kNotInitialized = 3,
  kInvalidDevice = 101,
  kInvalidContext = 201,
  kInvalidHandle = 400,
  kNotReady = 600,
  kIllegalAddress = 700,
  kNotSupported = 801,
  kCaptureUnsupported = 900,
  kCaptureInvalidated = 901,
};

using Work = std::function<void()>;
using HostFunction = void (*)(void*);

// Runs its callback when the last graph that retains it dies.
struct UserObject {
  HostFunction destroy;
  void* data;
  ~UserObject() { destroy(data); }
};

// Captured work, replayed in order on one stream.
struct Graph {
  std::vector<Work> work;
  std::vector<std::shared_ptr<UserObject>> retained;
  bool invalidated = false;
};

// Runs work in order, on a thread that exists only while there is some. Never freed, because
// events and queued work keep pointing to it. Any thread may call.
//
// As in CUDA, work on a device's default stream first waits for the work on its blocking streams,
// and the other way round. A stream is blocking unless it was made with kNonBlocking.
class Stream {
 public:
  static constexpr unsigned kNonBlocking = 1;

  Stream(int device, unsigned flags, int priority)
      : device(device), flags(flags), priority(priority) {}
  void push(Work work);
  // As `push`, but first blocks while `limit` launches are unfinished, unless that is 0.
  void launch(Work work, size_t limit);
  // For work on this stream: takes `time`. False if a sticky error came first.
  bool occupy(std::chrono::duration<double> time);
  // Runs `work` on the calling thread if the stream is idle.
  void pushOrRun(Work work);
  // A position after all the work queued so far.
  uint64_t mark();
  bool reached(uint64_t position);
  // Also returns once the device has a sticky error.
  void wait(uint64_t position);
  void wakeWaiters();
  // The streams whose work comes before this one's next, with no event between them.
  std::vector<Stream*> partners();
  // Makes what is queued next wait for them. `push`, `launch` and `pushOrRun` do this themselves.
  void followPartners();
  bool isDefault();

  const int device;
  const unsigned flags;
  const int priority;  // Only reported: streams never compete.
  Graph* capture = nullptr;

 private:
  void enqueue(Work work);
  void drain();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Work> queue_;
  std::deque<uint64_t> launches_;  // The positions of the unfinished ones.
  uint64_t queued_ = 0, done_ = 0;
  bool running_ = false;
};

struct Block {
  uintptr_t base;
  size_t size;
  bool pinned;
  int device;
  // The model of what NCCL keeps in this block. It goes when the block is freed.
  std::shared_ptr<void> model;
};

int currentDevice();
Error selectDevice(int device);
// One bit for each device that holds a context.
unsigned contexts();
// As with a real driver, a child cannot use CUDA if its parent did before the fork.
bool forkedAfterUse();
int attribute(int which);

inline int deviceAtBus(const char* busId) {
  return static_cast<int>(std::strtol(std::strchr(busId, ':') + 1, nullptr, 16)) - kFirstBus;
}

Stream* newStream(unsigned flags, int priority = 0);
// Resolves the handles that stand for a default stream.
Stream* streamOf(void* handle);
std::vector<Stream*> allStreams();
// As with a real driver, this fails during a graph capture on the device, and spoils the capture.
Error synchronizeDevice(int device);

Error allocate(void** pointer, size_t size, bool pinned);
// Waits for the device first, as cudaFree does.
int release(void* pointer);
std::optional<Block> findBlock(const void* pointer);
size_t liveBlocks();
size_t allocatedBytes(int device);
// Gives the block at `base` a model, unless it has one. Returns the one that it has afterwards.
std::shared_ptr<void> attachModel(const void* base, std::shared_ptr<void> model);

}  // namespace simulator
