// Drives the client of CUPTI from many threads at once, for the sanitizers. It prints how many kernels were launched,
// and how many reached the journal. Compiling it also checks our declarations against NVIDIA's.
#include <cuda.h>
#include <cupti.h>

#include <cstddef>
#include <cstdio>

#include "cupti/client.h"

namespace ours = kprof::cupti;
using namespace kprof::journal;

#define SAME(Ours, field, Theirs, theirs) static_assert(offsetof(ours::Ours, field) == offsetof(Theirs, theirs))

template <class Ours, class Theirs>
constexpr bool is_same_work() {
  return offsetof(Ours, start) == offsetof(Theirs, start) && offsetof(Ours, end) == offsetof(Theirs, end) &&
         offsetof(Ours, place.device) == offsetof(Theirs, deviceId) &&
         offsetof(Ours, place.context) == offsetof(Theirs, contextId) &&
         offsetof(Ours, place.stream) == offsetof(Theirs, streamId) &&
         offsetof(Ours, correlation) == offsetof(Theirs, correlationId) &&
         offsetof(Ours, graph) == offsetof(Theirs, graphId) &&
         offsetof(Ours, graph_node) == offsetof(Theirs, graphNodeId);
}
static_assert(is_same_work<ours::Kernel, CUpti_ActivityKernel10>() &&
              is_same_work<ours::Copy, CUpti_ActivityMemcpy6>());
static_assert(is_same_work<ours::PeerCopy, CUpti_ActivityMemcpyPtoP4>());
static_assert(is_same_work<ours::Memset, CUpti_ActivityMemset4>());
SAME(Kernel, name, CUpti_ActivityKernel10, name);
SAME(Kernel, grid, CUpti_ActivityKernel10, gridX);
SAME(Kernel, block, CUpti_ActivityKernel10, blockX);
SAME(Kernel, registers, CUpti_ActivityKernel10, registersPerThread);
SAME(Kernel, dynamic_shared_bytes, CUpti_ActivityKernel10, dynamicSharedMemory);
SAME(Copy, target, CUpti_ActivityMemcpy6, dstKind);
SAME(PeerCopy, bytes, CUpti_ActivityMemcpyPtoP4, bytes);
SAME(Memset, memory, CUpti_ActivityMemset4, memoryKind);
SAME(Call, thread, CUpti_ActivityAPI, threadId);
SAME(Call, correlation, CUpti_ActivityAPI, correlationId);
SAME(Sync, event, CUpti_ActivitySynchronization2, cudaEventId);
SAME(Event, event, CUpti_ActivityCudaEvent2, eventId);
SAME(Overhead, start, CUpti_ActivityOverhead3, start);
static_assert(int(ours::Kind::kPeerCopy) == CUPTI_ACTIVITY_KIND_MEMCPY2);

constexpr int kThreads = 4, kLaunches = 5000, kSessions = 3;
Heap& heap = *new Heap;
Ring& ring = *new Ring;

void launch_many(CUcontext context, CUfunction kernel) {
  cuCtxSetCurrent(context);
  CUstream stream;
  cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING);
  uint64_t cycles = 1;
  void* arguments[] = {&cycles};
  Writer operators;
  for (int launch = 0; launch < kLaunches; ++launch) {
    cuLaunchKernel(kernel, 1 + launch % 700, 1, 1, 1, 1, 1, 0, stream, arguments, nullptr);
    operators.write(ring, 1, {kprof::raw_clock_ns(), 0, 0, 0, Phase::kInstant, Tag::kOperator}, Key(),
                    [] { return Description(); });
  }
  cuStreamSynchronize(stream);
}

int count_kernels() {
  int count = 0;
  for (const auto& memory : heap.drain()) {
    Chunk& chunk = *memory->chunk();
    for (uint32_t at = 0; at < chunk.published; ++at) count += chunk.records()[at].tag == Tag::kKernel;
  }
  return count;
}

int main(int, char** arguments) {
  CUcontext context;
  CUmodule module;
  CUfunction kernel;
  cuInit(0), cuDevicePrimaryCtxRetain(&context, 0), cuCtxSetCurrent(context);
  cuModuleLoadData(&module, arguments[1]), cuModuleGetFunction(&kernel, module, "spin_kernel");
  heap.open(), ring.open(Mapping::make(8 * Chunk::kBytes));

  using ours::Client;
  const ours::Functions functions{
      [](uint32_t flags) -> int { return cuptiActivityFlushAll(flags); },
      [](uint8_t* buffer, size_t used, void** record) -> int {
        return cuptiActivityGetNextRecord(buffer, used, reinterpret_cast<CUpti_Activity**>(record));
      },
      [](void*, uint32_t, size_t* count) -> int { return cuptiActivityGetNumDroppedRecords(nullptr, 0, count); }};
  int kept = 0;
  for (int session = 0; session < kSessions; ++session) {
    Client& client = Client::the();
    const uint64_t launch = ours::call_key(ours::Kind::kDriverCall, CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel);
    client.start(functions, {{launch, "cuLaunchKernel"}}, ring), client.open(heap);
    cuptiActivityRegisterTimestampCallback(Client::raw_clock);
    cuptiActivityRegisterCallbacks(Client::lend, [](CUcontext, uint32_t, uint8_t* buffer, size_t size, size_t used) {
      Client::take_back(nullptr, 0, buffer, size, used);
    });
    cuptiActivityEnable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL), cuptiActivityEnable(CUPTI_ACTIVITY_KIND_DRIVER);
    std::vector<std::thread> threads;
    for (int thread = 0; thread < kThreads; ++thread) threads.emplace_back(launch_many, context, kernel);
    for (int turn = 0; turn < 50; ++turn) {
      turn % 2 ? client.close(ring) : client.open(ring);
      client.flush(false), client.is_capturing();
      kept += count_kernels();
    }
    for (std::thread& thread : threads) thread.join();
    client.flush(true), client.close(heap), client.stop();
    kept += count_kernels();
  }
  std::printf("%d %d\n", kSessions * kThreads * kLaunches, kept);
}
