#include "cuda/streams.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <unordered_set>

#include "core/a100.h"
#include "core/call.h"
#include "core/machine.h"
#include "cuda/capture.h"
#include "cupti/records.h"

namespace standin {
namespace {

constexpr Time kSubmitCost = 2'500;     // to the calling thread
constexpr Time kLaunchLatency = 4'000;  // until an idle stream starts the work
constexpr Time kGapBetweenWork = 1'000;
constexpr size_t kLaunchQueueDepth = 1024;
constexpr int kDefaultHardwareQueues = 8;
constexpr uint32_t kFirstStreamId = 7;  // which the default stream has in real traces

auto& live_streams = *new std::unordered_set<const void*>;

// Returns the end of all that the stream's next work must follow.
Time end_of_earlier_work(const Stream& stream) {
  const Context& context = context_of(stream.device);
  Time end = stream.free_at;
  if (stream.is_default()) {
    for (const Stream* other : context.streams) {
      if (other->is_blocking) end = std::max(end, other->free_at);
    }
  } else if (stream.is_blocking) {
    end = std::max(end, context.default_stream->free_at);
  }
  return end;
}

// Unlike `wait_until`, it keeps the lock.
void spin_for(Time length) {
  const Time end = now() + length;
  while (now() < end) continue;
}

void wait_for_room_in_queue(Stream& stream) {
  const Time start = now();
  std::deque<Time>& ends = stream.queued_ends;
  while (!ends.empty() && ends.front() <= start) ends.pop_front();
  if (ends.size() < kLaunchQueueDepth) return;
  wait_until(ends.front());
  report_overhead(CUPTI_ACTIVITY_OVERHEAD_COMMAND_BUFFER_FULL, start);
}

CUstream new_stream_handle(unsigned flags, int priority = kLeastStreamPriority) {
  return reinterpret_cast<CUstream>(create_stream(current_context(), flags, priority));
}

// The stream itself is kept, since a capture or a waiting thread may still point to it.
void destroy_stream(Stream& stream) {
  std::erase(context_of(stream.device).streams, &stream);
  live_streams.erase(&stream);
}

int synchronize(Stream& stream, Sync sync) {
  const Time start = now();
  const Time end = end_of_earlier_work(stream);
  refuse_if_captured(stream);
  refuse_unsafe_call();
  if (sync == Sync::kWait) wait_until(end);
  const int status = now() < end ? cudaErrorNotReady : cudaSuccess;
  report_sync(CUPTI_ACTIVITY_SYNCHRONIZATION_TYPE_STREAM_SYNCHRONIZE, start, stream.device, &stream, nullptr, status);
  return status;
}

void synchronize(Context& context) {
  const Time start = now();
  refuse_if_captured(context);
  wait_until(context.free_at);
  report_sync(CUPTI_ACTIVITY_SYNCHRONIZATION_TYPE_CONTEXT_SYNCHRONIZE, start, context.device, nullptr, nullptr);
}

}  // namespace

uint32_t new_stream_id() {
  static uint32_t next_id = kFirstStreamId;
  return next_id++;
}

Stream* create_stream(Context& context, unsigned flags, int priority) {
  const bool is_blocking = !(flags & cudaStreamNonBlocking);
  auto* stream = new Stream{context.device, new_stream_id(), is_blocking, priority};
  live_streams.insert(stream);
  context.streams.push_back(stream);
  return stream;
}

Stream& stream_of(CUstream handle) {
  if (handle == CU_STREAM_PER_THREAD) unimplemented("the per-thread default stream");
  if (!handle || handle == CU_STREAM_LEGACY) {
    require(current_context().is_active(), CUDA_ERROR_CONTEXT_IS_DESTROYED);
    return *current_context().default_stream;
  }
  require(live_streams.contains(handle), cudaErrorInvalidResourceHandle);
  return *reinterpret_cast<Stream*>(handle);
}

Time submit(Stream& stream, Work work) {
  spin_for(kSubmitCost);
  if (is_capturing(stream)) {
    add_node(stream, std::move(work));
    return 0;
  }
  wait_for_room_in_queue(stream);
  const Time start = earliest_start(stream);
  const Time end = start + time_to_run(work);
  occupy(stream, start, end);
  stream.queued_ends.push_back(end);
  perform(work, {stream.device, stream.id, start, end});
  if (launches_block() && work.kind == Work::Kind::kKernel) wait_until(end);
  return end;
}

// With one hardware queue, work starts in the order of its calls, whatever its stream.
Time earliest_start(const Stream& stream) {
  static const bool has_one_queue = setting("CUDA_DEVICE_MAX_CONNECTIONS", kDefaultHardwareQueues) == 1;
  const Time start = std::max(now() + kLaunchLatency, end_of_earlier_work(stream) + kGapBetweenWork);
  return has_one_queue ? std::max(start, context_of(stream.device).last_start) : start;
}

void occupy(Stream& stream, Time start, Time end) {
  Context& context = context_of(stream.device);
  stream.free_at = end;
  context.free_at = std::max(context.free_at, end);
  context.last_start = std::max(context.last_start, start);
  const Time forgotten = now() - kSecond;
  while (!context.busy.empty() && context.busy.front().second < forgotten) context.busy.pop_front();
  context.busy.emplace_back(start, end);
}

Time time_to_run(const Work& work) {
  const double slowdown = a100::kClockKhz / 1000.0 / clock_mhz();
  return work.kind == Work::Kind::kKernel ? static_cast<Time>(work.duration * slowdown) : work.duration;
}

void perform(const Work& work, const Placement& where) {
  static const char* faulty_name = std::getenv("STANDIN_GPU_FAULT");
  if (faulty_name && work.name && std::strstr(work.name, faulty_name)) fault_at(where.end);
  if (work.effect) work.effect();
  report_work(work, where);
}

bool launches_block() {
  static const bool block = setting("CUDA_LAUNCH_BLOCKING", 0);
  return block;
}

extern "C" {

cudaError_t cudaStreamCreate(cudaStream_t* out) {
  return runtime_call(CUPTI_RUNTIME_TRACE_CBID_cudaStreamCreate_v3020, Needs::kContext,
                      [&] { *out = new_stream_handle(cudaStreamDefault); });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* out, unsigned flags) {
  return runtime_call(CUPTI_RUNTIME_TRACE_CBID_cudaStreamCreateWithFlags_v5000, Needs::kContext,
                      [&] { *out = new_stream_handle(flags); });
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* out, unsigned flags, int priority) {
  return runtime_call(CUPTI_RUNTIME_TRACE_CBID_cudaStreamCreateWithPriority_v5050, Needs::kContext,
                      [&] { *out = new_stream_handle(flags, priority); });
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return runtime_call(CUPTI_RUNTIME_TRACE_CBID_cudaStreamDestroy_v5050, Needs::kContext,
                      [&] { destroy_stream(stream_of(stream)); });
}

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* out) {
  return runtime_call(CUPTI_RUNTIME_TRACE_CBID_cudaStreamGetPriority_v5050, Needs::kContext,
                      [&] { *out = stream_of(stream).priority; });
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return runtime_call(CUPTI_RUNTIME_TRACE_CBID_cudaDeviceGetStreamPriorityRange_v5050, Needs::kContext, [&] {
    *least = kLeastStreamPriority;
    *greatest = kGreatestStreamPriority;
  });
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return runtime_call(CUPTI_RUNTIME_TRACE_CBID_cudaStreamQuery_v3020, Needs::kContext,
                      [&] { return synchronize(stream_of(stream), Sync::kQuery); });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return runtime_call(CUPTI_RUNTIME_TRACE_CBID_cudaStreamSynchronize_v3020, Needs::kContext,
                      [&] { return synchronize(stream_of(stream), Sync::kWait); });
}

cudaError_t cudaDeviceSynchronize() {
  return runtime_call(CUPTI_RUNTIME_TRACE_CBID_cudaDeviceSynchronize_v3020, Needs::kContext,
                      [] { synchronize(current_context()); });
}

CUresult cuStreamCreate(CUstream* out, unsigned flags) {
  return driver_call(CUPTI_DRIVER_TRACE_CBID_cuStreamCreate, Needs::kContext, [&] { *out = new_stream_handle(flags); });
}

CUresult cuStreamDestroy(CUstream stream) {
  return driver_call(CUPTI_DRIVER_TRACE_CBID_cuStreamDestroy_v2, Needs::kDriver,
                     [&] { destroy_stream(stream_of(stream)); });
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext* out) {
  return driver_call(CUPTI_DRIVER_TRACE_CBID_cuStreamGetCtx, Needs::kDriver,
                     [&] { *out = handle_of(&context_of(stream_of(stream).device)); });
}

CUresult cuStreamQuery(CUstream stream) {
  return driver_call(CUPTI_DRIVER_TRACE_CBID_cuStreamQuery, Needs::kContext,
                     [&] { return synchronize(stream_of(stream), Sync::kQuery); });
}

CUresult cuStreamSynchronize(CUstream stream) {
  return driver_call(CUPTI_DRIVER_TRACE_CBID_cuStreamSynchronize, Needs::kContext,
                     [&] { return synchronize(stream_of(stream), Sync::kWait); });
}

CUresult cuCtxSynchronize() {
  return driver_call(CUPTI_DRIVER_TRACE_CBID_cuCtxSynchronize, Needs::kContext, [] { synchronize(current_context()); });
}

}  // extern "C"
}  // namespace standin
