#include "device_api.h"

#include "symbol.h"

namespace teardown {
namespace {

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
  bool synchronize() const override { return synchronize_() == 0; }

 private:
  void* library_;
  int (*init_)(unsigned) = Symbol(library_, "cuInit");
  int (*getCount_)(int*) = Symbol(library_, "cuDeviceGetCount");
  int (*getDevice_)(int*) = Symbol(library_, "cuCtxGetDevice");
  int (*retain_)(void**, int) = Symbol(library_, "cuDevicePrimaryCtxRetain");
  int (*release_)(int) = Symbol(library_, "cuDevicePrimaryCtxRelease_v2");
  int (*setCurrent_)(void*) = Symbol(library_, "cuCtxSetCurrent");
  int (*synchronize_)() = Symbol(library_, "cuCtxSynchronize");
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
  bool synchronize() const override { return synchronize_() == 0; }

 private:
  void* library_;
  int (*getCount_)(int*) = Symbol(library_, "hipGetDeviceCount");
  int (*getDevice_)(int*) = Symbol(library_, "hipGetDevice");
  int (*setDevice_)(int) = Symbol(library_, "hipSetDevice");
  int (*synchronize_)() = Symbol(library_, "hipDeviceSynchronize");
};

}  // namespace

const DeviceApi* cudaApi(void* library) { return new Cuda(library); }
const DeviceApi* hipApi(void* library) { return new Hip(library); }

}  // namespace teardown
