#include "cuda/capture.h"

#include <pthread.h>

#include <utility>

#include "core/call.h"
#include "cuda/graphs.h"

namespace standin {

struct Capture {
  unsigned long long id;
  cudaStreamCaptureMode mode;
  pthread_t thread;
  Graph* graph;
  std::vector<Stream*> streams;  // the first began it
  bool is_invalid = false;
  bool has_ended = false;
};

namespace {

auto& open_captures = *new std::vector<std::shared_ptr<Capture>>;
thread_local cudaStreamCaptureMode threads_capture_mode = cudaStreamCaptureModeGlobal;

[[noreturn]] void invalidate(Capture& capture, int code) {
  capture.is_invalid = true;
  throw Failure{code};
}

// The default stream waits for blocking streams, so it cannot be used while one of them is captured.
Capture* capture_that_blocks(const Stream& stream) {
  if (!stream.is_default()) return nullptr;
  for (const auto& capture : open_captures) {
    for (const Stream* member : capture->streams) {
      if (member->is_blocking && member->device == stream.device) return capture.get();
    }
  }
  return nullptr;
}

void begin_capture(Stream& stream, cudaStreamCaptureMode mode) {
  static unsigned long long last_id = 0;
  require(!stream.is_default(), cudaErrorStreamCaptureUnsupported);
  require(!stream.capture, cudaErrorIllegalState);
  auto* graph = new Graph{new_graph_id(), stream.id};
  stream.capture = std::make_shared<Capture>(Capture{++last_id, mode, pthread_self(), graph, {&stream}});
  open_captures.push_back(stream.capture);
}

// Returns whether the stream that began the capture has waited for every node.
bool is_joined(const Capture& capture) {
  const std::deque<Node>& nodes = capture.graph->nodes;
  std::vector<bool> reached(nodes.size());
  for (const size_t leaf : capture.streams.front()->leaves) reached[leaf] = true;
  for (size_t count = nodes.size(); count > 0; --count) {
    if (!reached[count - 1]) return false;
    for (const size_t earlier : nodes[count - 1].after) reached[earlier] = true;
  }
  return true;
}

void end_capture(CUstream handle, cudaGraph_t* out) {
  *out = nullptr;
  Stream& stream = stream_of(handle);
  const std::shared_ptr<Capture> capture = stream.capture;
  require(capture != nullptr, cudaErrorIllegalState);
  if (capture->streams.front() != &stream) invalidate(*capture, cudaErrorStreamCaptureUnmatched);
  require(capture->mode == cudaStreamCaptureModeRelaxed || capture->thread == pthread_self(),
          cudaErrorStreamCaptureWrongThread);
  const bool was_joined = is_joined(*capture);
  for (Stream* member : capture->streams) {
    member->capture.reset();
    member->leaves.clear();
  }
  capture->has_ended = true;
  std::erase(open_captures, capture);
  require(!capture->is_invalid, cudaErrorStreamCaptureInvalidated);
  require(was_joined, cudaErrorStreamCaptureUnjoined);
  *out = handle_of(capture->graph);
}

cudaStreamCaptureStatus capture_status(const Stream& stream) {
  require(!capture_that_blocks(stream), cudaErrorStreamCaptureImplicit);
  if (!stream.capture) return cudaStreamCaptureStatusNone;
  return stream.capture->is_invalid ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
}

// The array lasts until this thread asks again.
const cudaGraphNode_t* handles_of_leaves(const Stream& stream) {
  thread_local auto& handles = *new std::vector<cudaGraphNode_t>;
  handles.clear();
  for (const size_t leaf : stream.leaves) handles.push_back(handle_of(&stream.capture->graph->nodes[leaf]));
  return handles.data();
}

// The array has an item for each leaf, and lasts as long as that of the leaves.
template <class EdgeData>
const EdgeData* plain_edges(const Stream& stream) {
  thread_local auto& edges = *new std::vector<EdgeData>;
  edges.assign(stream.leaves.size(), EdgeData{});
  return edges.data();
}

template <class Id>
cudaStreamCaptureStatus describe_capture(const Stream& stream, Id* id, cudaGraph_t* graph,
                                         const cudaGraphNode_t** leaves, size_t* leaf_count) {
  const cudaStreamCaptureStatus status = capture_status(stream);
  if (id && stream.capture) *id = stream.capture->id;
  if (graph && stream.capture) *graph = handle_of(stream.capture->graph);
  if (leaves) *leaves = handles_of_leaves(stream);
  if (leaf_count) *leaf_count = stream.leaves.size();
  return status;
}

}  // namespace

bool is_capturing(Stream& stream) {
  if (Capture* blocker = capture_that_blocks(stream)) invalidate(*blocker, cudaErrorStreamCaptureImplicit);
  if (!stream.capture) return false;
  require(!stream.capture->is_invalid, cudaErrorStreamCaptureInvalidated);
  return true;
}

void add_node(Stream& stream, Work work) {
  std::deque<Node>& nodes = stream.capture->graph->nodes;
  nodes.push_back({std::move(work), stream.leaves, stream.id});
  stream.leaves = {nodes.size() - 1};
}

void join_capture(Stream& stream, const Event& event) {
  if (!event.capture) {
    if (event.was_recorded()) invalidate(*stream.capture, cudaErrorStreamCaptureIsolation);
    return;
  }
  require(!event.capture->has_ended, cudaErrorInvalidValue);
  if (stream.is_default()) invalidate(*event.capture, cudaErrorStreamCaptureImplicit);
  if (!stream.capture) {
    stream.capture = event.capture;
    stream.capture->streams.push_back(&stream);
  } else if (stream.capture != event.capture) {
    invalidate(*stream.capture, cudaErrorStreamCaptureMerge);
  }
  for (const size_t leaf : event.leaves) stream.leaves.push_back(leaf);
}

// The rule is that in the documentation of cudaThreadExchangeStreamCaptureMode.
void refuse_unsafe_call() {
  if (threads_capture_mode == cudaStreamCaptureModeRelaxed) return;
  for (const auto& capture : open_captures) {
    const bool is_own_and_strict = capture->thread == pthread_self() && capture->mode != cudaStreamCaptureModeRelaxed;
    const bool both_are_global =
        threads_capture_mode == cudaStreamCaptureModeGlobal && capture->mode == cudaStreamCaptureModeGlobal;
    if (is_own_and_strict || both_are_global) invalidate(*capture, cudaErrorStreamCaptureUnsupported);
  }
}

void refuse_if_captured(Stream& stream) {
  if (is_capturing(stream)) invalidate(*stream.capture, cudaErrorStreamCaptureUnsupported);
}

void refuse_if_captured(const Event& event) {
  if (!event.capture) return;
  require(!event.capture->has_ended, cudaErrorInvalidValue);
  invalidate(*event.capture, cudaErrorCapturedEvent);
}

void refuse_if_captured(const Context& context) {
  for (const Stream* stream : context.streams) {
    if (stream->capture) invalidate(*stream->capture, cudaErrorStreamCaptureUnsupported);
  }
}

extern "C" {

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  return runtime_call(CUPTI_RUNTIME_TRACE_CBID_cudaStreamBeginCapture_v10000, Needs::kContext,
                      [&] { begin_capture(stream_of(stream), mode); });
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* out) {
  return runtime_call(CUPTI_RUNTIME_TRACE_CBID_cudaStreamEndCapture_v10000, Needs::kContext,
                      [&] { end_capture(stream, out); });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* out) {
  return runtime_call(CUPTI_RUNTIME_TRACE_CBID_cudaStreamIsCapturing_v10000, Needs::kContext,
                      [&] { *out = capture_status(stream_of(stream)); });
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t** leaves,
                                     const cudaGraphEdgeData** edges, size_t* leaf_count) {
  return runtime_call(CUPTI_RUNTIME_TRACE_CBID_cudaStreamGetCaptureInfo_v12030, Needs::kContext, [&] {
    *status = describe_capture(stream_of(handle), id, graph, leaves, leaf_count);
    if (edges) *edges = plain_edges<cudaGraphEdgeData>(stream_of(handle));
  });
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return runtime_call(CUPTI_RUNTIME_TRACE_CBID_cudaThreadExchangeStreamCaptureMode_v10010, Needs::kDriver,
                      [&] { std::swap(*mode, threads_capture_mode); });
}

// The driver's modes and statuses have the same numbers as the runtime's.

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  return driver_call(CUPTI_DRIVER_TRACE_CBID_cuStreamBeginCapture_v2, Needs::kContext,
                     [&] { begin_capture(stream_of(stream), static_cast<cudaStreamCaptureMode>(mode)); });
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* out) {
  return driver_call(CUPTI_DRIVER_TRACE_CBID_cuStreamEndCapture, Needs::kContext, [&] { end_capture(stream, out); });
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* out) {
  return driver_call(CUPTI_DRIVER_TRACE_CBID_cuStreamIsCapturing, Needs::kDriver,
                     [&] { *out = static_cast<CUstreamCaptureStatus>(capture_status(stream_of(stream))); });
}

CUresult cuStreamGetCaptureInfo(CUstream stream, CUstreamCaptureStatus* status, cuuint64_t* id, CUgraph* graph,
                                const CUgraphNode** leaves, const CUgraphEdgeData** edges, size_t* leaf_count) {
  return driver_call(CUPTI_DRIVER_TRACE_CBID_cuStreamGetCaptureInfo_v3, Needs::kContext, [&] {
    *status = static_cast<CUstreamCaptureStatus>(describe_capture(stream_of(stream), id, graph, leaves, leaf_count));
    if (edges) *edges = plain_edges<CUgraphEdgeData>(stream_of(stream));
  });
}

CUresult cuStreamGetCaptureInfo_v2(CUstream stream, CUstreamCaptureStatus* status, cuuint64_t* id, CUgraph* graph,
                                   const CUgraphNode** leaves, size_t* leaf_count) {
  return driver_call(CUPTI_DRIVER_TRACE_CBID_cuStreamGetCaptureInfo_v2, Needs::kContext, [&] {
    *status = static_cast<CUstreamCaptureStatus>(describe_capture(stream_of(stream), id, graph, leaves, leaf_count));
  });
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return driver_call(CUPTI_DRIVER_TRACE_CBID_cuThreadExchangeStreamCaptureMode, Needs::kDriver, [&] {
    const cudaStreamCaptureMode previous = threads_capture_mode;
    threads_capture_mode = static_cast<cudaStreamCaptureMode>(*mode);
    *mode = static_cast<CUstreamCaptureMode>(previous);
  });
}

}  // extern "C"
}  // namespace standin
