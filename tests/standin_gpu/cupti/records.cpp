#include "cupti/records.h"

#include <cupti_version.h>
#include <pthread.h>
#include <unistd.h>

#include <bitset>
#include <map>

#include "cupti/buffers.h"

namespace standin {
namespace {

#if CUPTI_API_VERSION >= 130200
using KernelRecord = CUpti_ActivityKernel11;
#else
using KernelRecord = CUpti_ActivityKernel10;
#endif
using CallRecord = CUpti_ActivityAPI;
using CopyRecord = CUpti_ActivityMemcpy6;
using FillRecord = CUpti_ActivityMemset4;
using SyncRecord = CUpti_ActivitySynchronization2;
using EventRecord = CUpti_ActivityCudaEvent2;
using ExternalIdRecord = CUpti_ActivityExternalCorrelation;
using OverheadRecord = CUpti_ActivityOverhead3;

constexpr int kNodeIndexBits = 32;  // a node's id has its graph's id above these

std::bitset<CUPTI_ACTIVITY_KIND_COUNT> enabled_kinds;
bool events_have_times = false;
auto& single_calls = *new std::map<CallId, bool>;  // that were turned on or off apart from their kind
CUpti_ActivityThreadIdType thread_id_type = CUPTI_ACTIVITY_THREAD_ID_TYPE_DEFAULT;

struct PlacedWork {
  Work work;
  Placement where;
};

struct ThreadState {
  uint32_t correlation_id = 0;  // of the call that it is making
  std::vector<PlacedWork> held_nodes;
  std::map<CUpti_ExternalCorrelationKind, std::vector<uint64_t>> external_ids;  // a stack for each kind
};

ThreadState& thread_state() {
  thread_local auto& state = *new ThreadState;
  return state;
}

// By CUPTI's default, a thread is known by pthread_self, cut to 32 bits.
uint32_t thread_id() {
  thread_local const uint32_t system_id = gettid();
  return thread_id_type == CUPTI_ACTIVITY_THREAD_ID_TYPE_SYSTEM ? system_id : static_cast<uint32_t>(pthread_self());
}

// getpid is a system call, which would cost more than the rest of a record.
uint32_t process_id() {
  static const uint32_t id = getpid();
  return id;
}

uint32_t context_id(int device) { return device + 1; }

CUpti_ActivityKind activity_kind(CallId id) {
  return id.domain == CUPTI_CB_DOMAIN_RUNTIME_API ? CUPTI_ACTIVITY_KIND_RUNTIME : CUPTI_ACTIVITY_KIND_DRIVER;
}

bool is_recorded(CallId id) {
  const auto single = single_calls.find(id);
  return (single == single_calls.end() ? enabled_kinds[activity_kind(id)] : single->second) && !was_forked();
}

// The setting of a kind overrides those that its single calls were given before.
CUptiResult enable_kind(CUpti_ActivityKind kind, bool enable) {
  std::lock_guard hold(state_lock());
  enabled_kinds[kind] = enable;
  std::erase_if(single_calls, [&](const auto& entry) { return activity_kind(entry.first) == kind; });
  return CUPTI_SUCCESS;
}

CUpti_ActivityKind activity_kind(const Work& work) {
  if (work.kind == Work::Kind::kKernel) return CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL;
  return work.kind == Work::Kind::kCopy ? CUPTI_ACTIVITY_KIND_MEMCPY : CUPTI_ACTIVITY_KIND_MEMSET;
}

CUpti_ActivityMemoryKind memory_kind(Memory memory) {
  if (memory == Memory::kDevice) return CUPTI_ACTIVITY_MEMORY_KIND_DEVICE;
  return memory == Memory::kPinned ? CUPTI_ACTIVITY_MEMORY_KIND_PINNED : CUPTI_ACTIVITY_MEMORY_KIND_PAGEABLE;
}

CUpti_ActivityMemcpyKind copy_kind(const Work& copy) {
  const bool to_device = copy.to == Memory::kDevice;
  if (copy.from == Memory::kDevice)
    return to_device ? CUPTI_ACTIVITY_MEMCPY_KIND_DTOD : CUPTI_ACTIVITY_MEMCPY_KIND_DTOH;
  return to_device ? CUPTI_ACTIVITY_MEMCPY_KIND_HTOD : CUPTI_ACTIVITY_MEMCPY_KIND_HTOH;
}

KernelRecord kernel_record(const Work& kernel) {
  KernelRecord record{};
  record.name = kernel.name;
  record.gridX = kernel.grid.x;
  record.gridY = kernel.grid.y;
  record.gridZ = kernel.grid.z;
  record.blockX = kernel.block.x;
  record.blockY = kernel.block.y;
  record.blockZ = kernel.block.z;
  record.registersPerThread = kRegistersPerThread;
  record.dynamicSharedMemory = kernel.shared_bytes;
  return record;
}

CopyRecord copy_record(const Work& copy) {
  CopyRecord record{};
  record.copyKind = copy_kind(copy);
  record.srcKind = memory_kind(copy.from);
  record.dstKind = memory_kind(copy.to);
  record.bytes = copy.bytes;
  record.copyCount = 1;
  return record;
}

FillRecord fill_record(const Work& fill) {
  FillRecord record{};
  record.value = fill.value;
  record.bytes = fill.bytes;
  record.memoryKind = memory_kind(fill.to);
  return record;
}

// Adds the fields that the records of kernels, copies and fills share.
template <class Record>
void append_placed(Record record, const Work& work, const Placement& where) {
  record.kind = activity_kind(work);
  record.start = where.start;
  record.end = where.end;
  record.correlationId = thread_state().correlation_id;
  record.deviceId = where.device;
  record.contextId = context_id(where.device);
  record.streamId = where.stream_id;
  record.graphId = where.graph_id;
  record.graphNodeId = (uint64_t{where.graph_id} << kNodeIndexBits) | where.node_index;
  append_record(&record, sizeof record, {&record.start, &record.end}, where.end);
}

void append_work(const Work& work, const Placement& where) {
  switch (work.kind) {
    case Work::Kind::kKernel: append_placed(kernel_record(work), work, where); break;
    case Work::Kind::kCopy: append_placed(copy_record(work), work, where); break;
    case Work::Kind::kFill: append_placed(fill_record(work), work, where); break;
  }
}

void append_external_ids() {
  if (!enabled_kinds[CUPTI_ACTIVITY_KIND_EXTERNAL_CORRELATION]) return;
  for (const auto& [kind, stack] : thread_state().external_ids) {
    if (stack.empty()) continue;
    ExternalIdRecord record{};
    record.kind = CUPTI_ACTIVITY_KIND_EXTERNAL_CORRELATION;
    record.externalKind = kind;
    record.externalId = stack.back();
    record.correlationId = thread_state().correlation_id;
    append_record(&record, sizeof record);
  }
}

void append_call(CallId id, Time start, int status) {
  // Room is made first, so that the call's duration covers the request for a buffer.
  if (!make_room_for_record(sizeof(CallRecord))) return;
  CallRecord record{};
  record.kind = activity_kind(id);
  record.cbid = id.number;
  record.start = start;
  record.end = now();
  record.processId = process_id();
  record.threadId = thread_id();
  record.correlationId = thread_state().correlation_id;
  record.returnValue = status;
  append_record(&record, sizeof record, {&record.start, &record.end});
}

CUptiResult enable_call_records(CallId id, bool enable) {
  std::lock_guard hold(state_lock());
  single_calls[id] = enable;
  return CUPTI_SUCCESS;
}

}  // namespace

void begin_call(CallId id) {
  static uint32_t last_correlation_id = 0;
  thread_state().correlation_id = ++last_correlation_id;
  if (is_recorded(id)) append_external_ids();
}

void report_call(CallId id, Time start, int status) {
  if (is_recorded(id)) append_call(id, start, status);
  for (const auto& [work, where] : thread_state().held_nodes) append_work(work, where);
  thread_state().held_nodes.clear();
}

void report_work(const Work& work, const Placement& where) {
  if (!enabled_kinds[activity_kind(work)]) return;
  if (where.graph_id) {
    thread_state().held_nodes.push_back({work, where});
  } else {
    append_work(work, where);
  }
}

// Kineto asks only for synchronisation records, yet real traces show that it gets these too. NVIDIA does not promise
// that, so a variable turns it off.
void report_event(const Event& event, const Stream& stream) {
  static const bool come_with_syncs = setting("STANDIN_GPU_EVENT_RECORDS", 1);
  const bool is_implied = come_with_syncs && enabled_kinds[CUPTI_ACTIVITY_KIND_SYNCHRONIZATION];
  if (!enabled_kinds[CUPTI_ACTIVITY_KIND_CUDA_EVENT] && !is_implied) return;
  EventRecord record{};
  record.kind = CUPTI_ACTIVITY_KIND_CUDA_EVENT;
  record.correlationId = thread_state().correlation_id;
  record.contextId = context_id(event.device);
  record.streamId = stream.id;
  record.eventId = event.id;
  record.deviceId = event.device;
  record.cudaEventSyncId = event.record_number;
  if (events_have_times) {
    record.deviceTimestamp = event.done_at;
    append_record(&record, sizeof record, {&record.deviceTimestamp}, event.done_at);
  } else {
    append_record(&record, sizeof record);
  }
}

void report_sync(CUpti_ActivitySynchronizationType type, Time start, int device, const Stream* stream,
                 const Event* event, int status) {
  if (!enabled_kinds[CUPTI_ACTIVITY_KIND_SYNCHRONIZATION]) return;
  SyncRecord record{};
  record.kind = CUPTI_ACTIVITY_KIND_SYNCHRONIZATION;
  record.type = type;
  record.start = start;
  record.end = now();
  record.correlationId = thread_state().correlation_id;
  record.contextId = context_id(device);
  record.streamId = stream ? stream->id : CUPTI_SYNCHRONIZATION_INVALID_VALUE;
  record.cudaEventId = event ? event->id : CUPTI_SYNCHRONIZATION_INVALID_VALUE;
  record.cudaEventSyncId = event ? event->record_number : 0;
  record.returnValue = status;
  append_record(&record, sizeof record, {&record.start, &record.end});
}

void report_overhead(CUpti_ActivityOverheadKind kind, Time start) {
  if (!enabled_kinds[CUPTI_ACTIVITY_KIND_OVERHEAD]) return;
  OverheadRecord record{};
  record.kind = CUPTI_ACTIVITY_KIND_OVERHEAD;
  record.overheadKind = kind;
  record.objectKind = CUPTI_ACTIVITY_OBJECT_THREAD;
  record.objectId.pt = {process_id(), thread_id()};
  record.start = start;
  record.end = now();
  record.correlationId = thread_state().correlation_id;
  append_record(&record, sizeof record, {&record.start, &record.end});
}

size_t record_size(CUpti_ActivityKind kind) {
  switch (kind) {
    case CUPTI_ACTIVITY_KIND_RUNTIME:
    case CUPTI_ACTIVITY_KIND_DRIVER: return sizeof(CallRecord);
    case CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL: return sizeof(KernelRecord);
    case CUPTI_ACTIVITY_KIND_MEMCPY: return sizeof(CopyRecord);
    case CUPTI_ACTIVITY_KIND_MEMCPY2: return sizeof(CUpti_ActivityMemcpyPtoP4);  // none is ever written
    case CUPTI_ACTIVITY_KIND_MEMSET: return sizeof(FillRecord);
    case CUPTI_ACTIVITY_KIND_SYNCHRONIZATION: return sizeof(SyncRecord);
    case CUPTI_ACTIVITY_KIND_CUDA_EVENT: return sizeof(EventRecord);
    case CUPTI_ACTIVITY_KIND_EXTERNAL_CORRELATION: return sizeof(ExternalIdRecord);
    case CUPTI_ACTIVITY_KIND_OVERHEAD: return sizeof(OverheadRecord);
    default: unimplemented(("CUPTI's activity kind " + std::to_string(kind)).c_str());
  }
}

extern "C" {

CUptiResult cuptiActivityEnable(CUpti_ActivityKind kind) {
  record_size(kind);  // so that a kind which the stand-in lacks aborts here
  return enable_kind(kind, true);
}

CUptiResult cuptiActivityDisable(CUpti_ActivityKind kind) { return enable_kind(kind, false); }

CUptiResult cuptiSetThreadIdType(CUpti_ActivityThreadIdType type) {
  std::lock_guard hold(state_lock());
  thread_id_type = type;
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityEnableCudaEventDeviceTimestamps(uint8_t enable) {
  std::lock_guard hold(state_lock());
  events_have_times = enable;
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityEnableRuntimeApi(CUpti_CallbackId number, uint8_t enable) {
  return enable_call_records({CUPTI_CB_DOMAIN_RUNTIME_API, number}, enable);
}

CUptiResult cuptiActivityEnableDriverApi(CUpti_CallbackId number, uint8_t enable) {
  return enable_call_records({CUPTI_CB_DOMAIN_DRIVER_API, number}, enable);
}

CUptiResult cuptiActivityPushExternalCorrelationId(CUpti_ExternalCorrelationKind kind, uint64_t id) {
  thread_state().external_ids[kind].push_back(id);
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityPopExternalCorrelationId(CUpti_ExternalCorrelationKind kind, uint64_t* out) {
  std::vector<uint64_t>& stack = thread_state().external_ids[kind];
  if (stack.empty()) return CUPTI_ERROR_QUEUE_EMPTY;
  if (out) *out = stack.back();
  stack.pop_back();
  return CUPTI_SUCCESS;
}

CUptiResult cuptiFinalize() {
  std::lock_guard hold(state_lock());
  flush_buffers(Flush::kForced);
  enabled_kinds.reset();
  single_calls.clear();
  return CUPTI_SUCCESS;
}

}  // extern "C"
}  // namespace standin
