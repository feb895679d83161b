// The few driver calls that a teardown needs, for CUDA and for ROCm.
#pragma once

namespace teardown {

// Lives as long as the process. Any thread may call; only synchronize() can block for long.
class DeviceApi {
 public:
  virtual ~DeviceApi() = default;
  // Starts the driver and counts the devices. Zero if the driver refuses.
  virtual int count() const = 0;
  // False where the driver never started, and in the child of a fork.
  virtual bool usable() const = 0;
  // The calling thread's device, or -1. Creates no context.
  virtual int current() const = 0;
  // Makes `device` the calling thread's device. Pair a success with unbind().
  virtual bool bind(int device) const = 0;
  virtual void unbind(int device) const = 0;
  // Puts the calling thread back on a device that current() gave.
  virtual void restore(int device) const = 0;
  // Waits, without a limit, for all work on the calling thread's device.
  virtual bool synchronize() const = 0;
  // Whether the calling thread's device has an error that lasts until the process ends.
  virtual bool isDead() const = 0;
};

// Whether a CUDA or HIP error code is one that kills the context, such as an illegal address.
bool isStickyError(int code);

// Both throw std::runtime_error, naming the symbol that `library` lacks.
const DeviceApi* cudaApi(void* library);
const DeviceApi* hipApi(void* library);

}  // namespace teardown
