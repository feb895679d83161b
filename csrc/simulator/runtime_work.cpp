// The CUDA runtime: streams, events, graphs and kernels.
#include <chrono>

#include "entry.h"
#include "kernel.h"
#include "pace.h"

using namespace simulator;

namespace {

using Clock = std::chrono::steady_clock;
constexpr unsigned kDisableTiming = 2;

struct Event {
  bool timed = true;
  Stream* stream = nullptr;
  uint64_t position = 0;
  Graph* capture = nullptr;
  // The stream writes this before it reaches `position`.
  std::shared_ptr<Clock::time_point> time = nullptr;
  // For an event that was recorded on a whole context: each stream that was busy, and its position.
  std::vector<std::pair<Stream*, uint64_t>> others = {};
  bool pending() const {
    for (auto [other, mark] : others) {
      if (!other->reached(mark)) return true;
    }
    return stream && !stream->reached(position);
  }
  void wait() const {
    for (auto [other, mark] : others) other->wait(mark);
    if (stream) stream->wait(position);
  }
};

std::mutex eventMutex;

Event snapshot(const Event* event) {
  std::lock_guard lock(eventMutex);
  return *event;
}

void record(Event* event, Stream* stream) {
  stream->followPartners();
  bool timed = snapshot(event).timed;
  auto time = timed && !stream->capture ? std::make_shared<Clock::time_point>() : nullptr;
  if (time) stream->pushOrRun([time] { *time = Clock::now(); });
  Event now{timed, stream, stream->mark(), stream->capture, time};
  std::lock_guard lock(eventMutex);
  *event = now;
}

Error timeBetween(const Event& start, const Event& end, float* milliseconds) {
  if (!start.time || !end.time) return kInvalidHandle;
  if (start.pending() || end.pending()) return kNotReady;
  *milliseconds = std::chrono::duration<float, std::milli>(*end.time - *start.time).count();
  return kOk;
}

void waitFor(Stream* stream, Event event) {
  if (event.capture && event.stream->capture == event.capture) {
    stream->capture = event.capture;  // The stream joins the capture.
  } else if (event.pending()) {
    stream->push([event] { event.wait(); });
  }
}

void describeCapture(void* stream, int* status, uintptr_t* id, Graph** graph, size_t* edges) {
  Graph* capture = streamOf(stream)->capture;
  *status = capture != nullptr;
  if (!capture) return;
  if (id) *id = reinterpret_cast<uintptr_t>(capture);
  if (graph) *graph = capture;
  if (edges) *edges = 0;
}

Error endCapture(Graph* captured, Graph** graph) {
  for (Stream* stream : allStreams()) {
    if (stream->capture == captured) stream->capture = nullptr;
  }
  *graph = captured && !captured->invalidated ? captured : nullptr;
  if (*graph) return kOk;
  delete captured;
  return captured ? kCaptureInvalidated : kInvalidValue;
}

// A stream cannot be waited for or asked while it captures, and trying spoils the capture.
bool spoilsCapture(Stream* stream) {
  Graph* capture = stream->capture;
  if (capture) capture->invalidated = true;
  return capture != nullptr;
}

// The default stream is idle only when its partners are.
std::vector<Stream*> streamsToAwait(Stream* stream) {
  std::vector<Stream*> streams;
  if (stream->isDefault()) streams = stream->partners();
  streams.push_back(stream);
  return streams;
}

Error synchronize(Stream* stream) {
  if (spoilsCapture(stream)) return kCaptureUnsupported;
  for (Stream* awaited : streamsToAwait(stream)) awaited->wait(awaited->mark());
  return kOk;
}

Error query(Stream* stream) {
  if (spoilsCapture(stream)) return kCaptureUnsupported;
  for (Stream* awaited : streamsToAwait(stream)) {
    if (!awaited->reached(awaited->mark())) return kNotReady;
  }
  return kOk;
}

Error recordContext(int device, Event* event) {
  Event now{false};
  for (Stream* stream : allStreams()) {
    if (stream->device != device) continue;
    if (spoilsCapture(stream)) return kCaptureUnsupported;
    uint64_t mark = stream->mark();
    if (!stream->reached(mark)) now.others.emplace_back(stream, mark);
  }
  std::lock_guard lock(eventMutex);
  *event = now;
  return static_cast<Error>(stickyError(device));
}

// The same holds for an event that was recorded in a capture that is still open.
Error synchronize(Event event) {
  if (event.capture && event.stream->capture == event.capture) return synchronize(event.stream);
  event.wait();
  return kOk;
}

void replay(Graph* graph, Stream* stream) {
  auto run = [copy = *graph] {
    for (const Work& work : copy.work) work();
  };
  stream->launch(std::move(run), pace().queue);
}

// The start of cudaFuncAttributes, which three sizes open.
void describeKernel(int* attributes) {
  enum { kThreadsPerBlock = 6, kRegisters, kPtxVersion, kBinaryVersion, kFields = 16 };
  memset(attributes, 0, kFields * sizeof(int));
  attributes[kThreadsPerBlock] = 1024;
  attributes[kRegisters] = 32;
  attributes[kPtxVersion] = attributes[kBinaryVersion] = 80;
}

// The stream of a <<<...>>> launch, between the two calls that the compiler makes of it.
thread_local void* launchStream = nullptr;

struct Dim3 {
  unsigned x, y, z;
};

}  // namespace

DEVICE_ENTRY(cudaStreamCreate(Stream** stream), *stream = newStream(0))
DEVICE_ENTRY(cudaStreamCreateWithFlags(Stream** stream, unsigned flags), *stream = newStream(flags))
DEVICE_ENTRY(cudaStreamCreateWithPriority(Stream** stream, unsigned flags, int priority),
             *stream = newStream(flags, priority))
DEVICE_ENTRY(cudaStreamDestroy(), )
DEVICE_ENTRY(cudaStreamGetId(void* stream, Stream** id), *id = streamOf(stream))
DEVICE_ENTRY(cudaStreamSynchronize(void* stream),
             if (Error error = synchronize(streamOf(stream))) return error)
DEVICE_ENTRY(cudaStreamGetFlags(void* stream, unsigned* flags), *flags = streamOf(stream)->flags)
DEVICE_ENTRY(cudaStreamGetPriority(void* stream, int* priority),
             *priority = streamOf(stream)->priority)
DEVICE_ENTRY(cudaStreamWaitEvent(void* stream, Event* event),
             waitFor(streamOf(stream), snapshot(event)))
DEVICE_ENTRY(cudaLaunchHostFunc(void* stream, HostFunction function, void* data),
             streamOf(stream)->push([=] { function(data); }))
DEVICE_ENTRY(cudaStreamAddCallback(void* stream, void (*function)(void*, int, void*), void* data),
             streamOf(stream)->push([=] { function(stream, kOk, data); }))
DEVICE_ENTRY(cudaStreamQuery(void* stream), if (Error error = query(streamOf(stream))) return error)

DEVICE_ENTRY(cudaEventCreate(Event** event), *event = new Event)
DEVICE_ENTRY(cudaEventCreateWithFlags(Event** event, unsigned flags),
             *event = new Event{!(flags & kDisableTiming)})
DEVICE_ENTRY(cuEventCreate(Event** event, unsigned flags),
             *event = new Event{!(flags & kDisableTiming)})
HOST_ENTRY(cuCtxRecordEvent(intptr_t context, Event* event),
           return recordContext(int(context) - 1, event))
DEVICE_ENTRY(cudaEventDestroy(Event* event), delete event)
DEVICE_ENTRY(cudaEventRecord(Event* event, void* stream), record(event, streamOf(stream)))
DEVICE_ENTRY(cudaEventRecordWithFlags(Event* event, void* stream), record(event, streamOf(stream)))
DEVICE_ENTRY(cudaEventSynchronize(Event* event),
             if (Error error = synchronize(snapshot(event))) return error)
DEVICE_ENTRY(cudaEventElapsedTime(float* milliseconds, Event* start, Event* end),
             if (Error error = timeBetween(snapshot(start), snapshot(end),
                                           milliseconds)) return error)
DEVICE_ENTRY(cudaEventQuery(Event* event), if (snapshot(event).pending()) return kNotReady)

HOST_ENTRY(cudaThreadExchangeStreamCaptureMode(), )
DEVICE_ENTRY(cudaStreamBeginCapture(void* stream), streamOf(stream)->capture = new Graph)
DEVICE_ENTRY(cudaStreamEndCapture(void* stream, Graph** graph),
             return endCapture(streamOf(stream)->capture, graph))
DEVICE_ENTRY(cudaStreamIsCapturing(void* stream, int* status),
             describeCapture(stream, status, nullptr, nullptr, nullptr))
DEVICE_ENTRY(cuStreamIsCapturing(void* stream, int* status),
             return cudaStreamIsCapturing(stream, status))
DEVICE_ENTRY(cudaStreamGetCaptureInfo(void* stream, int* status, uintptr_t* id, Graph** graph,
                                      void*, void*, size_t* edges),
             describeCapture(stream, status, id, graph, edges))
DEVICE_ENTRY(cudaStreamGetCaptureInfo_v2(void* stream, int* status, uintptr_t* id, Graph** graph,
                                         void*, size_t* edges),
             describeCapture(stream, status, id, graph, edges))
DEVICE_ENTRY(cudaStreamGetCaptureInfo_v3(void* stream, int* status, uintptr_t* id, Graph** graph,
                                         void*, void*, size_t* edges),
             describeCapture(stream, status, id, graph, edges))
DEVICE_ENTRY(cudaStreamUpdateCaptureDependencies(), )
DEVICE_ENTRY(cudaStreamUpdateCaptureDependencies_v2(), )
DEVICE_ENTRY(cudaGraphAddEventRecordNode(), )
DEVICE_ENTRY(cudaGraphGetNodes(Graph* graph, void*, size_t* count), *count = graph->work.size())
DEVICE_ENTRY(cudaUserObjectCreate(UserObject** object, void* data, HostFunction destroy),
             *object = new UserObject{destroy, data})
DEVICE_ENTRY(cudaGraphRetainUserObject(Graph* graph, UserObject* object),
             graph->retained.emplace_back(object))
DEVICE_ENTRY(cudaGraphInstantiateWithFlags(Graph** copy, Graph* graph), *copy = new Graph(*graph))
DEVICE_ENTRY(cudaGraphDestroy(Graph* graph), delete graph)
DEVICE_ENTRY(cudaGraphExecDestroy(Graph* graph), delete graph)
DEVICE_ENTRY(cudaGraphInstantiate(Graph** copy, Graph* graph), *copy = new Graph(*graph))
DEVICE_ENTRY(cudaGraphLaunch(Graph* graph, void* stream), replay(graph, streamOf(stream)))

DEVICE_ENTRY(cudaFuncGetAttributes(int* attributes), describeKernel(attributes))
DEVICE_ENTRY(cudaFuncSetAttribute(), )
DEVICE_ENTRY(cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks), *blocks = 1)
DEVICE_ENTRY(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks), *blocks = 1)
DEVICE_ENTRY(cudaProfilerStart(), )
DEVICE_ENTRY(cudaProfilerStop(), )
DEVICE_ENTRY(cudaGetFuncBySymbol(void** function, void* symbol), *function = symbol)
HOST_ENTRY(__cudaGetKernel(void** kernel, void* symbol), *kernel = symbol)
DEVICE_ENTRY(__cudaLaunchKernel(const void* kernel, Dim3, Dim3, void** parameters, size_t,
                                void* stream),
             launchKernel(kernel, parameters, stream))
HOST_ENTRY(__cudaPushCallConfiguration(Dim3, Dim3, size_t, void* stream), launchStream = stream)
HOST_ENTRY(__cudaPopCallConfiguration(Dim3*, Dim3*, size_t*, void** stream), *stream = launchStream)
DEVICE_ENTRY(cudaLaunchKernel(const void* kernel, Dim3, Dim3, void** parameters, size_t,
                              void* stream),
             launchKernel(kernel, parameters, stream))
DEVICE_ENTRY(cudaLaunchKernelExC(const LaunchConfig* config, const void* kernel, void** parameters),
             launchKernel(kernel, parameters, config->stream))
