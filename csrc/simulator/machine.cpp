#include "machine.h"

#include <pthread.h>
#include <sys/mman.h>

#include <atomic>
#include <map>
#include <thread>

#include "faults.h"

namespace simulator {
namespace {

thread_local int current = 0;
std::atomic<unsigned> contextBits{0};
std::atomic<bool> forked{false};

struct Machine {
  std::mutex mutex;
  std::vector<Stream*> streams;
  Stream* defaults[kDevices] = {};
  std::vector<Stream*> blocking[kDevices];
  std::map<uintptr_t, Block> blocks;
};

// Never destroyed: stream threads outlive the static destructors.
Machine& machine() {
  static Machine* instance = [] {
    pthread_atfork([] { machine().mutex.lock(); }, [] { machine().mutex.unlock(); },
                   [] {
                     forked = contextBits != 0;
                     machine().mutex.unlock();
                   });
    return new Machine;
  }();
  return *instance;
}

void waitForDevice(int device) {
  for (Stream* stream : allStreams()) {
    if (stream->device == device) stream->wait(stream->mark());
  }
}

}  // namespace

void Stream::push(Work work) {
  followPartners();
  std::lock_guard lock(mutex_);
  if (capture) return capture->work.push_back(std::move(work));
  enqueue(std::move(work));
}

void Stream::launch(Work work, size_t limit) {
  followPartners();
  std::unique_lock lock(mutex_);
  if (capture) return capture->work.push_back(std::move(work));
  changed_.wait(lock, [&] { return !limit || launches_.size() < limit || stickyError(device); });
  enqueue(std::move(work));
  launches_.push_back(queued_);
}

bool Stream::occupy(std::chrono::duration<double> time) {
  if (time.count() <= 0) return true;
  std::unique_lock lock(mutex_);
  return !changed_.wait_for(lock, time, [&] { return stickyError(device) != 0; });
}

void Stream::enqueue(Work work) {
  queue_.push_back(std::move(work));
  ++queued_;
  if (running_) return;
  running_ = true;
  std::thread([this] { drain(); }).detach();
}

void Stream::pushOrRun(Work work) {
  followPartners();
  if (!capture && reached(mark())) {
    work();
  } else {
    push(std::move(work));
  }
}

bool Stream::isDefault() {
  std::lock_guard lock(machine().mutex);
  return this == machine().defaults[device];
}

std::vector<Stream*> Stream::partners() {
  if (flags & kNonBlocking) return {};
  std::lock_guard lock(machine().mutex);
  Stream* defaultStream = machine().defaults[device];
  if (this == defaultStream) return machine().blocking[device];
  if (!defaultStream) return {};
  return {defaultStream};
}

void Stream::followPartners() {
  if (capture) return;
  for (Stream* partner : partners()) {
    uint64_t position = partner->mark();
    if (partner->reached(position)) continue;
    std::lock_guard lock(mutex_);
    enqueue([partner, position] { partner->wait(position); });
  }
}

uint64_t Stream::mark() {
  std::lock_guard lock(mutex_);
  return queued_;
}

bool Stream::reached(uint64_t position) {
  std::lock_guard lock(mutex_);
  return done_ >= position;
}

void Stream::wait(uint64_t position) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return done_ >= position || stickyError(device); });
}

void Stream::wakeWaiters() {
  std::lock_guard lock(mutex_);
  changed_.notify_all();
}

void Stream::drain() {
  std::unique_lock lock(mutex_);
  while (!queue_.empty()) {
    Work work = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    if (!stickyError(device)) work();
    work = nullptr;  // A replay lets go of its graph before it counts as done.
    lock.lock();
    ++done_;
    if (!launches_.empty() && launches_.front() == done_) launches_.pop_front();
    changed_.notify_all();
  }
  running_ = false;
}

int currentDevice() { return current; }

Error selectDevice(int device) {
  if (device < 0 || device >= kDevices) return kInvalidDevice;
  current = device;
  contextBits |= 1u << device;
  return kOk;
}

unsigned contexts() { return contextBits; }
bool forkedAfterUse() { return forked; }

int attribute(int which) {
  enum {
    kThreadsPerBlock = 1,
    kGridX = 5,
    kWarpSize = 10,
    kProcessors = 16,
    kThreadsPerProcessor = 39,
    kMajor = 75,
    kSharedMemoryPerProcessor = 81,
    kSharedMemory = 97,
  };
  switch (which) {
    case kThreadsPerBlock:
      return 1024;
    case kGridX:
      return 0x7fffffff;
    case kThreadsPerProcessor:
      return 2048;
    case kWarpSize:
      return 32;
    case kProcessors:
      return 108;
    case kMajor:
      return 8;
    case kSharedMemoryPerProcessor:
    case kSharedMemory:
      return 166912;
    default:
      return 0;
  }
}

Stream* newStream(unsigned flags, int priority) {
  auto* stream = new Stream(current, flags, priority);
  std::lock_guard lock(machine().mutex);
  machine().streams.push_back(stream);
  if (!(flags & Stream::kNonBlocking)) machine().blocking[current].push_back(stream);
  return stream;
}

Stream* streamOf(void* handle) {
  if (reinterpret_cast<uintptr_t>(handle) > 2) return static_cast<Stream*>(handle);
  std::lock_guard lock(machine().mutex);
  Stream*& stream = machine().defaults[current];
  if (!stream) stream = machine().streams.emplace_back(new Stream(current, 0, 0));
  return stream;
}

std::vector<Stream*> allStreams() {
  std::lock_guard lock(machine().mutex);
  return machine().streams;
}

Error synchronizeDevice(int device) {
  for (Stream* stream : allStreams()) {
    if (Graph* capture = stream->capture; capture && stream->device == device) {
      capture->invalidated = true;
      return kCaptureUnsupported;
    }
  }
  waitForDevice(device);
  return kOk;
}

Error allocate(void** pointer, size_t size, bool pinned) {
  // The extra byte gives an empty block an address of its own.
  *pointer = mmap(nullptr, size + 1, PROT_READ | PROT_WRITE,
                  MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (*pointer == MAP_FAILED) return kOutOfMemory;
  contextBits |= 1u << current;
  auto base = reinterpret_cast<uintptr_t>(*pointer);
  std::lock_guard lock(machine().mutex);
  machine().blocks[base] = {base, size, pinned, current, nullptr};
  return kOk;
}

int release(void* pointer) {
  if (!pointer) return kOk;
  waitForDevice(current);
  if (int error = stickyError(current)) return error;
  std::unique_lock lock(machine().mutex);
  auto block = machine().blocks.extract(reinterpret_cast<uintptr_t>(pointer));
  if (!block) return kInvalidValue;
  lock.unlock();
  munmap(pointer, block.mapped().size + 1);
  return kOk;
}

std::optional<Block> findBlock(const void* pointer) {
  auto address = reinterpret_cast<uintptr_t>(pointer);
  std::lock_guard lock(machine().mutex);
  auto after = machine().blocks.upper_bound(address);
  if (after == machine().blocks.begin()) return std::nullopt;
  const Block& block = std::prev(after)->second;
  return address <= block.base + block.size ? std::optional(block) : std::nullopt;
}

size_t liveBlocks() {
  std::lock_guard lock(machine().mutex);
  return machine().blocks.size();
}

size_t allocatedBytes(int device) {
  std::lock_guard lock(machine().mutex);
  size_t bytes = 0;
  for (const auto& [base, block] : machine().blocks) {
    if (block.device == device && !block.pinned) bytes += block.size;
  }
  return bytes;
}

std::shared_ptr<void> attachModel(const void* base, std::shared_ptr<void> model) {
  std::lock_guard lock(machine().mutex);
  auto found = machine().blocks.find(reinterpret_cast<uintptr_t>(base));
  if (found == machine().blocks.end()) return nullptr;
  if (!found->second.model) found->second.model = std::move(model);
  return found->second.model;
}

}  // namespace simulator
