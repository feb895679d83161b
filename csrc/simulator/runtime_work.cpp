// The CUDA runtime: streams, events, graphs and kernels.
#include <dlfcn.h>

#include "entry.h"

using namespace simulator;

namespace {

struct Event {
  Stream* stream = nullptr;
  uint64_t position = 0;
  Graph* capture = nullptr;
  bool pending() const { return stream && !stream->reached(position); }
  void wait() const {
    if (stream) stream->wait(position);
  }
};

std::mutex eventMutex;

Event snapshot(const Event* event) {
  std::lock_guard lock(eventMutex);
  return *event;
}

void record(Event* event, Stream* stream) {
  Event now{stream, stream->mark(), stream->capture};
  std::lock_guard lock(eventMutex);
  *event = now;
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

Graph* endCapture(Graph* captured) {
  for (Stream* stream : allStreams()) {
    if (stream->capture == captured) stream->capture = nullptr;
  }
  return captured;
}

// Only NCCL's kernels do anything.
void launch(const void* kernel, void** parameters, void* stream) {
  Dl_info owner;
  if (dladdr(kernel, &owner) && strstr(owner.dli_fname, "libnccl.so")) {
    launchCollective(stream, parameters[0]);
  }
}

struct Dim3 {
  unsigned x, y, z;
};

}  // namespace

SUCCEEDS(cudaStreamCreate(Stream** stream), *stream = newStream())
SUCCEEDS(cudaStreamCreateWithFlags(Stream** stream), *stream = newStream())
SUCCEEDS(cudaStreamCreateWithPriority(Stream** stream), *stream = newStream())
SUCCEEDS(cudaStreamDestroy(), )
SUCCEEDS(cudaStreamGetId(void* stream, Stream** id), *id = streamOf(stream))
SUCCEEDS(cudaStreamSynchronize(void* stream), streamOf(stream)->wait(streamOf(stream)->mark()))
SUCCEEDS(cudaStreamWaitEvent(void* stream, Event* event),
         waitFor(streamOf(stream), snapshot(event)))
SUCCEEDS(cudaLaunchHostFunc(void* stream, HostFunction function, void* data),
         streamOf(stream)->push([=] { function(data); }))

extern "C" int cudaStreamQuery(void* stream) {
  return streamOf(stream)->reached(streamOf(stream)->mark()) ? kOk : kNotReady;
}

SUCCEEDS(cudaEventCreate(Event** event), *event = new Event)
SUCCEEDS(cudaEventCreateWithFlags(Event** event), *event = new Event)
SUCCEEDS(cudaEventDestroy(Event* event), delete event)
SUCCEEDS(cudaEventRecord(Event* event, void* stream), record(event, streamOf(stream)))
SUCCEEDS(cudaEventRecordWithFlags(Event* event, void* stream), record(event, streamOf(stream)))
SUCCEEDS(cudaEventSynchronize(Event* event), snapshot(event).wait())
SUCCEEDS(cudaEventElapsedTime(float* milliseconds), *milliseconds = 0)

extern "C" int cudaEventQuery(Event* event) { return snapshot(event).pending() ? kNotReady : kOk; }

SUCCEEDS(cudaThreadExchangeStreamCaptureMode(), )
SUCCEEDS(cudaStreamBeginCapture(void* stream), streamOf(stream)->capture = new Graph)
SUCCEEDS(cudaStreamEndCapture(void* stream, Graph** graph),
         *graph = endCapture(streamOf(stream)->capture))
SUCCEEDS(cudaStreamIsCapturing(void* stream, int* status),
         describeCapture(stream, status, nullptr, nullptr, nullptr))
SUCCEEDS(cudaStreamGetCaptureInfo(void* stream, int* status, uintptr_t* id, Graph** graph, void*,
                                  void*, size_t* edges),
         describeCapture(stream, status, id, graph, edges))
SUCCEEDS(cudaStreamGetCaptureInfo_v2(void* stream, int* status, uintptr_t* id, Graph** graph, void*,
                                     size_t* edges),
         describeCapture(stream, status, id, graph, edges))
SUCCEEDS(cudaStreamGetCaptureInfo_v3(void* stream, int* status, uintptr_t* id, Graph** graph, void*,
                                     void*, size_t* edges),
         describeCapture(stream, status, id, graph, edges))
SUCCEEDS(cudaStreamUpdateCaptureDependencies(), )
SUCCEEDS(cudaStreamUpdateCaptureDependencies_v2(), )
SUCCEEDS(cudaGraphAddEventRecordNode(), )
SUCCEEDS(cudaGraphGetNodes(Graph* graph, void*, size_t* count), *count = graph->work.size())
SUCCEEDS(cudaUserObjectCreate(UserObject** object, void* data, HostFunction destroy),
         *object = new UserObject{destroy, data})
SUCCEEDS(cudaGraphRetainUserObject(Graph* graph, UserObject* object),
         graph->retained.emplace_back(object))
SUCCEEDS(cudaGraphInstantiateWithFlags(Graph** copy, Graph* graph), *copy = new Graph(*graph))
SUCCEEDS(cudaGraphDestroy(Graph* graph), delete graph)
SUCCEEDS(cudaGraphExecDestroy(Graph* graph), delete graph)

extern "C" int cudaGraphLaunch(Graph* graph, void* stream) {
  streamOf(stream)->push([replay = *graph] {
    for (const Work& work : replay.work) work();
  });
  return kOk;
}

SUCCEEDS(cudaFuncGetAttributes(void* attributes), memset(attributes, 0, 64))
SUCCEEDS(cudaFuncSetAttribute(), )
SUCCEEDS(cudaGetFuncBySymbol(void** function, void* symbol), *function = symbol)
SUCCEEDS(__cudaGetKernel(void** kernel, void* symbol), *kernel = symbol)
SUCCEEDS(__cudaLaunchKernel(), )
SUCCEEDS(__cudaPushCallConfiguration(), )
SUCCEEDS(__cudaPopCallConfiguration(), )
SUCCEEDS(cudaLaunchKernel(const void* kernel, Dim3, Dim3, void** parameters, size_t, void* stream),
         launch(kernel, parameters, stream))
SUCCEEDS(cudaLaunchKernelExC(const LaunchConfig* config, const void* kernel, void** parameters),
         launch(kernel, parameters, config->stream))
