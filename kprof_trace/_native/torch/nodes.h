// Counts the nodes of the CUDA graph that is being captured, wherever an operator, a range or a line begins or ends.
// Each launch adds a node, so the counts show which operator made which, with no profiler running.
#pragma once

#include <mutex>
#include <vector>

#include "journal/writer.h"

namespace kprof::nodes {

// The driver's cuStreamGetCaptureInfo_v2 and cuGraphGetNodes. Both are allowed during a capture.
using GetCaptureInfo = int(void* stream, int* status, uint64_t* id, void** graph, const void** leaves, size_t* count);
using GetNodes = int(void* graph, void** nodes, size_t* count);
constexpr int kCaptureIsActive = 1;

struct Count {
  int64_t time;
  uint32_t thread;
  size_t nodes;
};

inline struct Counter {
  std::mutex lock;  // autograd's thread captures too
  void* stream = nullptr;
  GetCaptureInfo* get_capture_info = nullptr;  // null between captures
  GetNodes* get_nodes = nullptr;
  pthread_t thread = {};  // that began the capture
  std::vector<Count> counts;
}& counter = *new Counter;

// The graph is asked for each time, since an error in the capture may invalidate its handle.
inline void count() noexcept {
  const std::lock_guard hold(counter.lock);
  int status = 0;
  void* graph = nullptr;
  size_t nodes = 0;
  if (!counter.get_capture_info) return;
  if (counter.get_capture_info(counter.stream, &status, nullptr, &graph, nullptr, nullptr)) return;
  if (status != kCaptureIsActive || counter.get_nodes(graph, nullptr, &nodes)) return;
  try {
    if (nodes > (counter.counts.empty() ? 0 : counter.counts.back().nodes)) {
      counter.counts.push_back({raw_clock_ns(), journal::this_thread_id(), nodes});
    }
  } catch (const std::bad_alloc&) {
    counter.get_capture_info = nullptr;  // the counts then fall short of the graph, and none is used
  }
}

// Ranges and lines come from any thread, and another must not be taken for the one that launched.
inline void count_on_own_thread() noexcept {
  if (pthread_equal(counter.thread, pthread_self())) count();
}

}  // namespace kprof::nodes
