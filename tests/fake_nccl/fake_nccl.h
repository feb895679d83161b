// A scripted NCCL, for what the real one cannot be made to do. It also has HIP's device calls, so
// as a shared library it passes for RCCL. It records every breach of NCCL's rules.
#pragma once

#include <cstddef>

extern "C" {

enum FakeCall { kInit, kPoll, kFinalize, kDestroy, kAbort, kGroupStart, kGroupEnd, kFakeCalls };
// A call that hangs ignores the abort flag, and returns only after fakeRelease().
enum FakeFault { kWorks, kLate, kFails, kHangs };
enum FakeFreed { kNotFreed, kFreedByDestroy, kFreedByAbort };

struct FakeScript {
  int version;
  int device;
  int blocking;
  int stuck;       // Its work ends only when the abort flag rises.
  int asyncError;  // What polls report, once errorAfterMs has passed.
  int errorAfterMs;
  int lateMs;
  int failure;  // What a call that fails returns. Finalize keeps 4 for its refusals, and gives 3.
  int faults[kFakeCalls];
};

// The record is never deleted, so it can be asked about after the free. To make the communicator
// through ncclCommInitRankConfig, put this pointer at the start of the unique ID.
void* fakeCreate(const FakeScript* script);
void fakeRelease(void* comm);
int fakeFreed(void* comm);
// The first rule that was broken, or null.
const char* fakeViolation(void* comm);

// Calls that the program makes itself. They play no fault and never block, so a blocking
// communicator must not be stuck when it is finalized.
void fakeProgramFinalizes(void* comm);
void fakeProgramRevokes(void* comm);
void fakeProgramFrees(void* comm, FakeFreed how);
// From now on every free on its device waits for this communicator's work, as CUDA's frees do.
void fakeHoldFrees(void* comm);

struct FakeId {
  char bytes[128];
};

int ncclGetVersion(int* version);
int ncclGetUniqueId(FakeId* id);
int ncclCommInitRankConfig(void** comm, int size, FakeId id, int rank, void* config);
int ncclCommCuDevice(void* comm, int* device);
int ncclCommUserRank(void* handle, int* rank);
int ncclCommCount(void* handle, int* count);
int ncclCommGetAsyncError(void* comm, int* error);
int ncclCommFinalize(void* comm);
int ncclCommDestroy(void* comm);
int ncclCommAbort(void* comm);
int ncclGroupStart();
int ncclGroupEnd();

int hipGetDeviceCount(int* count);
int hipGetDevice(int* device);
int hipSetDevice(int device);
int hipMemGetInfo(size_t* free, size_t* total);
int hipDeviceSynchronize();
}
