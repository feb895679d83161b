// Reads torch's flight recorders without the GIL, through their exported functions.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace teardown {

// The paths of torch's loaded libraries. With no `gpu`, only Gloo's recorder is read.
struct Recorders {
  std::string cpu, gpu;
};

// Gloo's recorder, and then NCCL's: the classic backend's, and two names for the newer one's.
constexpr int kRecorders = 4;

// The classic backend's, as JSON. It queries CUDA events, so it can block for ever.
std::optional<std::string> flightRecords(const std::string& library, bool entries, bool onlyActive);

// The recorder that torch keeps under the name `backend`, as JSON. It makes no CUDA call.
std::optional<std::string> namedRecords(const std::string& cpuLibrary, const std::string& backend,
                                        bool entries, bool onlyActive);

// The address of that recorder's count of entries, or 0 unless its layout is the known one.
uintptr_t entryCounter(const std::string& cpuLibrary, const std::string& backend);

// All of one recorder of those that `stillness` was last given, or "". It is safe beside a graph
// capture, and can block for ever.
std::string allRecords(int recorder);

// In seconds. `pending` is for how long NCCL has had unfinished work, and finished none.
struct Stillness {
  double nccl, gloo, pending;
};

// Since when no operation has finished. The first call starts a thread that reads the recorders'
// counts twice a second, which makes no CUDA call. The child of a fork starts afresh.
Stillness stillness(const std::optional<Recorders>& recorders);

// Call before torch's statics are destroyed.
void stopReadingCounts();

}  // namespace teardown
