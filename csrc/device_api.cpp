#include "device_api.h"

#include <cstddef>
#include <initializer_list>

#include "symbol.h"

namespace teardown {
namespace {

using MemoryInfo = int (*)(size_t*, size_t*);

// Asking for the free memory needs the context, waits for no work, and is legal during a capture.
bool failsForGood(MemoryInfo memoryInfo) {
  size_t free = 0, total = 0;
  return isStickyError(memoryInfo(&free, &total));
}

class Cuda final : public DeviceApi {
 public:
  explicit Cuda(void* library) : library_(library) {}

  int count() const override {
    int devices = 0;
    return init_(0) == 0 && getCount_(&devices) == 0 ? devices : 0;
  }
  bool usable() const override {
    int devices = 0;
    return getCount_(&devices) == 0;
  }
  int current() const override {
    int device = -1;
    return getDevice_(&device) == 0 ? device : -1;
  }
  bool bind(int device) const override {
    void* context = nullptr;
    if (retain_(&context, device) != 0) return false;
    if (setCurrent_(context) == 0) return true;
    release_(device);
    return false;
  }
  void unbind(int device) const override { release_(device); }
  void restore(int device) const override {
    if (device < 0) setCurrent_(nullptr);
    if (device >= 0 && bind(device)) unbind(device);
  }
  bool synchronize() const override { return synchronize_() == 0; }
  bool isDead() const override { return failsForGood(memoryInfo_); }

 private:
  void* library_;
  int (*init_)(unsigned) = Symbol(library_, "cuInit");
  int (*getCount_)(int*) = Symbol(library_, "cuDeviceGetCount");
  int (*getDevice_)(int*) = Symbol(library_, "cuCtxGetDevice");
  int (*retain_)(void**, int) = Symbol(library_, "cuDevicePrimaryCtxRetain");
  int (*release_)(int) = Symbol(library_, "cuDevicePrimaryCtxRelease_v2");
  int (*setCurrent_)(void*) = Symbol(library_, "cuCtxSetCurrent");
  int (*synchronize_)() = Symbol(library_, "cuCtxSynchronize");
  MemoryInfo memoryInfo_ = Symbol(library_, "cuMemGetInfo_v2");
};

class Hip final : public DeviceApi {
 public:
  explicit Hip(void* library) : library_(library) {}

  int count() const override {
    int devices = 0;
    return getCount_(&devices) == 0 ? devices : 0;
  }
  bool usable() const override { return count() > 0; }
  int current() const override {
    int device = -1;
    return getDevice_(&device) == 0 ? device : -1;
  }
  bool bind(int device) const override { return setDevice_(device) == 0; }
  void unbind(int) const override {}
  void restore(int device) const override { setDevice_(device); }
  bool synchronize() const override { return synchronize_() == 0; }
  bool isDead() const override { return failsForGood(memoryInfo_); }

 private:
  void* library_;
  int (*getCount_)(int*) = Symbol(library_, "hipGetDeviceCount");
  int (*getDevice_)(int*) = Symbol(library_, "hipGetDevice");
  int (*setDevice_)(int) = Symbol(library_, "hipSetDevice");
  int (*synchronize_)() = Symbol(library_, "hipDeviceSynchronize");
  MemoryInfo memoryInfo_ = Symbol(library_, "hipMemGetInfo");
};

}  // namespace

bool isStickyError(int code) {
  // ECC, NVLink and contained errors; then an illegal address, a launch that timed out, a destroyed
  // context and an assertion; then the other faults of a kernel; then a device that must be reset,
  // or that MPS has ended; then "unknown".
  for (int sticky :
       {214, 220, 226, 700, 702, 709, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911, 999}) {
    if (code == sticky) return true;
  }
  return false;
}

const DeviceApi* cudaApi(void* library) { return new Cuda(library); }
const DeviceApi* hipApi(void* library) { return new Hip(library); }

}  // namespace teardown
