#include "cuda/graphs.h"

#include <algorithm>

#include "core/call.h"
#include "cuda/capture.h"
#include "cuda/kernels.h"
#include "cuda/streams.h"

namespace standin {
namespace {

constexpr Time kReplayCost = 5'000;  // to the calling thread
constexpr Time kReplayCostPerNode = 300;
constexpr Time kGapBetweenNodes = 600;

// An executable graph is a copy of its source, with an id of its own.
Graph& graph_of(cudaGraph_t handle) { return *reinterpret_cast<Graph*>(handle); }
Graph& graph_of(cudaGraphExec_t handle) { return *reinterpret_cast<Graph*>(handle); }
const Work& work_of(cudaGraphNode_t handle) { return reinterpret_cast<const Node*>(handle)->work; }

cudaGraphExec_t instantiate(const Graph& source) {
  auto* graph = new Graph(source);
  graph->id = new_graph_id();
  for (const Node& node : graph->nodes) {
    if (node.stream_id != graph->origin_stream_id && !graph->branches.contains(node.stream_id)) {
      graph->branches[node.stream_id] = new_stream_id();
    }
  }
  return reinterpret_cast<cudaGraphExec_t>(graph);
}

void replay(const Graph& graph, Stream& stream) {
  refuse_if_captured(stream);
  wait_until(now() + kReplayCost + kReplayCostPerNode * graph.nodes.size());
  const Time graph_start = earliest_start(stream);
  Time graph_end = graph_start;
  std::vector<Time> ends(graph.nodes.size());
  for (uint32_t index = 0; index < graph.nodes.size(); ++index) {
    const Node& node = graph.nodes[index];
    Time start = graph_start;
    for (const size_t earlier : node.after) start = std::max(start, ends[earlier] + kGapBetweenNodes);
    ends[index] = start + time_to_run(node.work);
    graph_end = std::max(graph_end, ends[index]);
    const uint32_t stream_id = node.stream_id == graph.origin_stream_id ? stream.id : graph.branches.at(node.stream_id);
    perform(node.work, {stream.device, stream_id, start, ends[index], graph.id, index});
  }
  occupy(stream, graph_start, graph_end);
  if (launches_block()) wait_until(graph_end);
}

// With no array, it only counts them.
void list_nodes(Graph& graph, cudaGraphNode_t* nodes, size_t* count) {
  if (!nodes) {
    *count = graph.nodes.size();
    return;
  }
  *count = std::min(*count, graph.nodes.size());
  for (size_t index = 0; index < *count; ++index) nodes[index] = handle_of(&graph.nodes[index]);
}

}  // namespace

uint32_t new_graph_id() {
  static uint32_t last_id = 0;
  return ++last_id;
}

extern "C" {

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* count) {
  return runtime_call(CUPTI_RUNTIME_TRACE_CBID_cudaGraphGetNodes_v10000, Needs::kContext,
                      [&] { list_nodes(graph_of(graph), nodes, count); });
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* out, cudaGraph_t graph, unsigned long long /*flags*/) {
  return runtime_call(CUPTI_RUNTIME_TRACE_CBID_cudaGraphInstantiate_v12000, Needs::kContext,
                      [&] { *out = instantiate(graph_of(graph)); });
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* out, cudaGraph_t graph, unsigned long long /*flags*/) {
  return runtime_call(CUPTI_RUNTIME_TRACE_CBID_cudaGraphInstantiateWithFlags_v11040, Needs::kContext,
                      [&] { *out = instantiate(graph_of(graph)); });
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
  return runtime_call(CUPTI_RUNTIME_TRACE_CBID_cudaGraphLaunch_v10000, Needs::kContext,
                      [&] { replay(graph_of(graph), stream_of(stream)); });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return runtime_call(CUPTI_RUNTIME_TRACE_CBID_cudaGraphDestroy_v10000, Needs::kContext,
                      [&] { delete &graph_of(graph); });
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) {
  return runtime_call(CUPTI_RUNTIME_TRACE_CBID_cudaGraphExecDestroy_v10000, Needs::kContext,
                      [&] { delete &graph_of(graph); });
}

CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode* nodes, size_t* count) {
  return driver_call(CUPTI_DRIVER_TRACE_CBID_cuGraphGetNodes, Needs::kDriver,
                     [&] { list_nodes(graph_of(graph), nodes, count); });
}

CUresult cuGraphNodeGetType(CUgraphNode node, CUgraphNodeType* out) {
  return driver_call(CUPTI_DRIVER_TRACE_CBID_cuGraphNodeGetType, Needs::kDriver, [&] {
    const Work::Kind kind = work_of(node).kind;
    *out = kind == Work::Kind::kKernel ? CU_GRAPH_NODE_TYPE_KERNEL
           : kind == Work::Kind::kCopy ? CU_GRAPH_NODE_TYPE_MEMCPY
                                       : CU_GRAPH_NODE_TYPE_MEMSET;
  });
}

// A kernel's arguments are not kept.
CUresult cuGraphKernelNodeGetParams(CUgraphNode node, CUDA_KERNEL_NODE_PARAMS* out) {
  return driver_call(CUPTI_DRIVER_TRACE_CBID_cuGraphKernelNodeGetParams_v2, Needs::kDriver, [&] {
    const Work& work = work_of(node);
    require(work.kind == Work::Kind::kKernel, cudaErrorInvalidValue);
    *out = {};
    out->func = function_named(work.name);
    out->gridDimX = work.grid.x, out->gridDimY = work.grid.y, out->gridDimZ = work.grid.z;
    out->blockDimX = work.block.x, out->blockDimY = work.block.y, out->blockDimZ = work.block.z;
    out->sharedMemBytes = work.shared_bytes;
  });
}

}  // extern "C"
}  // namespace standin
