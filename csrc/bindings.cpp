// nccl_teardown._core. Conversions only; _core.pyi describes the module.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstdint>

#include "communicator.h"
#include "deputy.h"
#include "early_wake.h"
#include "environment.h"
#include "exit_timer.h"
#include "flight_records.h"
#include "own_sockets.h"
#include "python_thread.h"
#include "running_time.h"
#include "stream_mark.h"
#include "thread_sample.h"
#include "torch_backend.h"
#include "unchanged.h"
#include "watchdog.h"
#include "work_mark.h"

namespace py = pybind11;
using namespace teardown;

namespace {

// In the order of the enums.
constexpr const char* kOutcomes[] = {"destroyed", "aborted", "abandoned", "failed"};
constexpr const char* kReasons[] = {"requested", "nccl_error", "grace_expired", "deadline",
                                    "call_failed"};
constexpr const char* kStages[] = {"finalize", "destroy", "abort"};
constexpr const char* kStreamStates[] = {"idle", "busy", "capturing"};

// Takes the GIL back outside any destructor: during finalization that can unwind the thread.
template <typename Work>
auto withoutGil(Work work) {
  PyThreadState* state = PyEval_SaveThread();
  decltype(work()) value{};
  std::exception_ptr error;
  try {
    value = work();
  } catch (const std::exception&) {
    error = std::current_exception();
  }
  PyEval_RestoreThread(state);
  if (error) std::rethrow_exception(error);
  return value;
}

Handle toHandle(uintptr_t address) { return reinterpret_cast<Handle>(address); }

int64_t packed(Status status) {
  return static_cast<int64_t>(status.error) * 4 + static_cast<int>(status.phase);
}

py::tuple asTuple(const Result& result) {
  py::dict stages;
  for (int stage = 0; stage < kNoStage; ++stage) {
    if (result.stages[stage] > 0) stages[kStages[stage]] = result.stages[stage];
  }
  return py::make_tuple(kOutcomes[static_cast<int>(result.outcome)],
                        kReasons[static_cast<int>(result.reason)], result.error, result.call,
                        result.seconds, stages);
}

void bindLibrary(py::module_& module) {
  py::class_<NcclApi, std::unique_ptr<NcclApi, py::nodelete>>(module, "Library")
      .def_static("bind", &NcclApi::bind, py::return_value_policy::reference)
      .def_readonly("path", &NcclApi::path)
      .def_readonly("version", &NcclApi::version)
      .def_readonly("rccl", &NcclApi::rccl)
      .def_property_readonly("aborts_in_two_phases", &NcclApi::abortsInTwoPhases)
      .def("device_count", [](const NcclApi& api) { return api.device ? api.device->count() : 0; })
      .def("unique_id",
           [](const NcclApi& api) {
             UniqueId id{};
             int result = withoutGil([&] { return api.getUniqueId(&id); });
             return py::make_tuple(result, py::bytes(id.bytes, sizeof id.bytes));
           })
      .def("async_error",
           [](const NcclApi& api, uintptr_t handle) {
             return Communicator::asyncError(api, toHandle(handle));
           })
      .def("device_of",
           [](const NcclApi& api, uintptr_t handle) {
             int device = api.device ? api.device->current() : 0;
             if (handle && api.poll(toHandle(handle)) == kSuccess) {
               api.commCuDevice(toHandle(handle), &device);
             }
             return std::max(device, 0);
           })
      .def("error_string",
           [](const NcclApi& api, int code) {
             return py::bytes(api.getErrorString ? api.getErrorString(code) : "");
           })
      .def("last_error",
           [](const NcclApi& api) {
             return py::bytes(api.getLastError ? api.getLastError(nullptr) : "");
           })
      .def_property_readonly("can_revoke", [](const NcclApi& api) { return !!api.commRevoke; })
      .def("revoke",
           [](const NcclApi& api, uintptr_t handle) {
             if (!api.commRevoke) throw std::runtime_error("this NCCL has no ncclCommRevoke");
             return withoutGil([&] { return api.commRevoke(toHandle(handle), 0); });
           })
      .def("group_start", [](const NcclApi& api) { return api.groupStart(); })
      .def("group_end", [](const NcclApi& api) { return withoutGil(api.groupEnd); })
      .def("prepare_early_wake", &prepareEarlyWake)
      .def("why_no_early_wake", &whyNoEarlyWake)
      .def("early_wake_counts", [](const NcclApi& api) {
        EarlyWakeCounts counts = earlyWakeCounts(api);
        return py::make_tuple(counts.teardowns, counts.polls, counts.endedEarly);
      });
  py::class_<EarlyWake>(module, "EarlyWake")
      .def(py::init<const NcclApi&>())
      .def("end", &EarlyWake::end);
}

void bindCommunicator(py::module_& module) {
  py::class_<Communicator, std::shared_ptr<Communicator>>(module, "Communicator")
      .def_static("adopt",
                  [](const NcclApi& api, uintptr_t handle, std::optional<int> device) {
                    return Communicator::adopt(api, toHandle(handle), device);
                  })
      .def_static("create",
                  [](const NcclApi& api, const std::string& id, int rank, int size,
                     std::optional<int> device, bool blocking) {
                    InitArguments init{{}, rank, size, blocking};
                    id.copy(init.id.bytes, sizeof init.id.bytes);
                    return Communicator::create(api, init, device);
                  })
      .def_static("unfinished", &Communicator::unfinished)
      .def("status", [](Communicator& comm) { return packed(comm.status()); })
      .def("wait_ready",
           [](Communicator& comm, double seconds) {
             return packed(withoutGil([&] { return comm.waitReady(deadlineAfter(seconds)); }));
           })
      .def("handle", [](Communicator& comm) { return reinterpret_cast<uintptr_t>(comm.handle()); })
      .def_property_readonly("device", &Communicator::device)
      .def("membership",
           [](Communicator& comm) -> std::optional<std::pair<int, int>> {
             auto known = comm.membership();
             return known ? std::optional(std::pair(known->rank, known->size)) : std::nullopt;
           })
      .def("begin_use", &Communicator::beginUse)
      .def("end_use", &Communicator::endUse)
      .def("is_aborted", &Communicator::isAborted)
      .def("in_progress_for", &Communicator::inProgressFor)
      .def("synchronize",
           [](Communicator& comm) { return withoutGil([&] { return comm.synchronize(); }); })
      .def("bind_thread",
           [](Communicator& comm) { return withoutGil([&] { return comm.bindThread(); }); })
      .def("request_destroy", [](Communicator& comm, double grace,
                                 bool wake) { comm.requestDestroy(deadlineAfter(grace), wake); })
      .def("request_abort", &Communicator::requestAbort)
      .def("wait",
           [](Communicator& comm, double seconds) {
             return withoutGil([&] { return comm.wait(deadlineAfter(seconds)); });
           })
      .def("result", [](Communicator& comm) { return asTuple(comm.result()); })
      .def("freed_elsewhere",
           [](Communicator& comm, bool aborted) {
             comm.freedElsewhere(aborted ? Outcome::aborted : Outcome::destroyed);
           })
      .def("disown", &Communicator::disown);
}

void bindMarks(py::module_& module) {
  module.def("state_of_stream", [](const NcclApi& api, int device, uintptr_t stream) {
    StreamState state = withoutGil([&] { return stateOfStream(api, device, toHandle(stream)); });
    return kStreamStates[static_cast<int>(state)];
  });
  py::class_<StreamMark>(module, "StreamMark")
      .def(py::init([](const NcclApi& api, int device, uintptr_t stream) {
        return withoutGil(
            [&] { return std::make_unique<StreamMark>(api, device, toHandle(stream)); });
      }))
      .def("is_done",
           [](const StreamMark& mark) { return withoutGil([&] { return mark.isDone(); }); })
      .def("seconds", &StreamMark::seconds);
  py::class_<WorkMark>(module, "WorkMark")
      .def_static("record",
                  [](const std::vector<uintptr_t>& streams) {
                    return withoutGil([&] { return WorkMark::record(streams); });
                  })
      .def_static("is_supported", &WorkMark::isSupported)
      .def_static("any_is_capturing",
                  [](const std::vector<uintptr_t>& streams) {
                    return withoutGil([&] { return WorkMark::anyIsCapturing(streams); });
                  })
      .def("wait", [](WorkMark& mark, double seconds) -> std::optional<int> {
        int state = withoutGil([&] { return mark.wait(deadlineAfter(seconds)); });
        return state == WorkMark::kNotReady ? std::nullopt : std::optional(state);
      });
}

// In every pybind11, the word after Python's header points to the C++ object, or to something else
// that can be read. Its users check the object's virtual table.
void* objectOf(const py::handle& bound) { return *reinterpret_cast<void**>(bound.ptr() + 1); }

void bindTorch(py::module_& module) {
  py::class_<TorchBackend>(module, "TorchBackend")
      .def_static("of",
                  [](const std::string& library, const py::handle& backend) {
                    return TorchBackend::of(library, objectOf(backend));
                  })
      .def("communicator",
           [](const TorchBackend& backend) {
             return reinterpret_cast<uintptr_t>(withoutGil([&] { return backend.communicator(); }));
           })
      .def("note_finished_work",
           [](const TorchBackend& backend) {
             withoutGil([&] { return backend.noteFinishedWork(), true; });
           })
      .def("counters", &TorchBackend::counters)
      .def("was_aborted", [](const TorchBackend& backend) {
        return withoutGil([&] { return backend.wasAborted(); });
      });
  module.def("prefixed_key",
             [](const std::string& library, const py::handle& store, const std::string& key) {
               return prefixedKey(library, objectOf(store), key);
             });
  module.def("flight_records", [](const std::string& library, bool entries, bool onlyActive) {
    return withoutGil([&] { return flightRecords(library, entries, onlyActive); });
  });
  module.def("named_records",
             [](const std::string& library, const std::string& backend, bool onlyActive) {
               return withoutGil([&] { return namedRecords(library, backend, true, onlyActive); });
             });
  module.def("entry_counter", &entryCounter);
  module.def("while_unchanged", &whileUnchanged);
  module.def("stillness", [](const std::string& cpu, const std::string& gpu) {
    auto [nccl, gloo, pending] = stillness(Recorders{cpu, gpu});
    return py::make_tuple(nccl, gloo, pending);
  });
  module.def("stop_reading_counts", [] { withoutGil([] { return stopReadingCounts(), true; }); });
  module.def("watch_backend", [](uintptr_t id, const TorchBackend& backend,
                                 const std::string& thread, double patience, double silence) {
    withoutGil([&] { return watchBackend(id, backend, thread, patience, silence), true; });
  });
  module.def("unwatch_backend",
             [](uintptr_t id) { withoutGil([&] { return unwatchBackend(id), true; }); });
  module.def("heartbeats_can_be_read", &heartbeatsCanBeRead);
  module.def("watchdog_is_silent",
             [](uintptr_t id) { return withoutGil([&] { return watchdogIsSilent(id); }); });
  module.def("feed_watchdog", &feedWatchdog);
}

}  // namespace

PYBIND11_MODULE(_core, module) {
  bindLibrary(module);
  bindCommunicator(module);
  bindMarks(module);
  bindTorch(module);
  module.def("simulated", &simulated);
  module.def("running_time", [] { return keepTime(), secondsBetween({}, Clock::now()); });
  module.def("native_stack",
             [](int thread) { return withoutGil([&] { return nativeStack(thread); }); });
  module.def("main_thread_steps", &mainThreadSteps);
  module.def("brief_deputy", [](std::vector<std::string> command, std::string text, int status,
                                int store, bool hasFailed, double longestStall, double seconds) {
    briefDeputy({command, text, status, store, hasFailed, longestStall}, seconds);
  });
  module.def("note_saves", &noteSaves);
  module.def("withdraw_brief", &withdrawBrief);
  module.def("replace_variables", &replaceVariables);
  module.def("is_sticky_error", &isStickyError);
  module.def("listening_ports", [] { return withoutGil(listeningPorts); });
  module.def("spawn", [](const std::string& name, const py::object& callable) {
    spawnPythonThread(name, callable.ptr());
  });
  module.def("park_threads_at_exit", &parkPythonThreadsAtExit);
  module.def("make_exit_raise_instances", &makeExitRaiseInstances);
  module.def("leak", [](const py::object& object) { object.inc_ref(); });
  module.def("arm_exit_timer", &armExitTimer);
  module.def("postpone_exit_timer", &postponeExitTimer);
  module.def("fail_exit", &failExit);
  module.def("exit_1_on_sigterm", &exit1OnSigterm);
  module.def("end_process",
             [](int code) { withoutGil([&] { return endProcess(code, nullptr), true; }); });
  module.def("obey_only", &obeyOnly);
  module.def("has_handler", &hasHandler);
  module.def("watch_signal", &watchSignal);
  module.def("limit_signal", &limitSignal);
  module.def("signal_age", &signalAge);
  module.def("acknowledge_signal", &acknowledgeSignal);
  module.def("forget_signal", &forgetSignal);
}
