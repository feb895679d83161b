#include "nccl_api.h"

#include <map>
#include <memory>

#include "symbol.h"

namespace teardown {
namespace {

constexpr int kOldestVersion = 21800;

std::unique_ptr<NcclApi> resolve(void* library) {
  auto api = std::make_unique<NcclApi>();
  int (*getVersion)(int*) = Symbol(library, "ncclGetVersion");
  if (getVersion(&api->version) != kSuccess) throw std::runtime_error("ncclGetVersion failed");
  if (api->version < kOldestVersion) {
    throw std::runtime_error("its version code is " + std::to_string(api->version) +
                             ", and 2.18 or later is needed");
  }
  api->getUniqueId = Symbol(library, "ncclGetUniqueId");
  api->commInitRankConfig = Symbol(library, "ncclCommInitRankConfig");
  api->commCuDevice = Symbol(library, "ncclCommCuDevice");
  api->commUserRank = Symbol(library, "ncclCommUserRank");
  api->commCount = Symbol(library, "ncclCommCount");
  api->commGetAsyncError = Symbol(library, "ncclCommGetAsyncError");
  api->commFinalize = Symbol(library, "ncclCommFinalize");
  api->commDestroy = Symbol(library, "ncclCommDestroy");
  api->commAbort = Symbol(library, "ncclCommAbort");
  api->commRevoke = reinterpret_cast<int (*)(Handle, int)>(dlsym(library, "ncclCommRevoke"));
  api->getErrorString =
      reinterpret_cast<const char* (*)(int)>(dlsym(library, "ncclGetErrorString"));
  api->getLastError = reinterpret_cast<const char* (*)(Handle)>(dlsym(library, "ncclGetLastError"));
  api->groupStart = Symbol(library, "ncclGroupStart");
  api->groupEnd = Symbol(library, "ncclGroupEnd");

  // RCCL links the HIP runtime, and dlsym searches a library's dependencies.
  api->rccl = dlsym(library, "hipSetDevice") != nullptr;
  if (api->rccl) {
    api->device = hipApi(library);
  } else if (void* driver = dlopen("libcuda.so.1", RTLD_NOW)) {
    api->device = cudaApi(driver);
  }
  return api;
}

}  // namespace

const NcclApi& NcclApi::bind(const std::string& path) {
  static auto& bound = *new std::map<void*, const NcclApi*>;
  // The reference is never dropped, so the code outlives every worker.
  void* library = dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  if (!library) throw std::runtime_error(path + " is not loaded in this process");
  const NcclApi*& known = bound[library];
  if (known) return *known;
  try {
    auto api = resolve(library);
    api->path = path;
    return *(known = api.release());
  } catch (const std::runtime_error& error) {
    throw std::runtime_error("cannot use " + path + " as NCCL: " + error.what());
  }
}

bool simulated() { return dlsym(RTLD_DEFAULT, "simulatedLiveBlocks") != nullptr; }

}  // namespace teardown
