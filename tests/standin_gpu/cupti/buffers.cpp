#include "cupti/buffers.h"

#include <cupti_activity.h>

#include <algorithm>
#include <cstring>
#include <ctime>
#include <utility>
#include <vector>

#include "cupti/records.h"

namespace standin {
namespace {

constexpr size_t kSmallestBuffer = 1024;
constexpr int kClockReadingTries = 8;

// A time in a buffer that is still on our clock.
struct Stamp {
  size_t offset;
  Time ends_at;  // of its record's work
};

struct Buffer {
  uint8_t* data = nullptr;
  size_t size = 0;
  size_t used = 0;
  Time complete_at = 0;
  std::vector<Stamp> stamps;
};

// The same instant on both clocks.
struct ClockReading {
  Time ours = 0;
  uint64_t clients = 0;
};

uint64_t wall_clock() {
  timespec time;
  clock_gettime(CLOCK_REALTIME, &time);
  return time.tv_sec * kSecond + time.tv_nsec;
}

CUpti_BuffersCallbackRequestFunc request_buffer = nullptr;
CUpti_BuffersCallbackCompleteFunc return_buffer = nullptr;
CUpti_TimestampCallbackFunc client_clock = wall_clock;
ClockReading first_reading;
size_t dropped_records = 0;
auto& buffers = *new std::vector<Buffer>;  // records go into the last

// The try that took least time is the one that was least disturbed.
ClockReading read_clocks() {
  ClockReading best;
  Time shortest = kNever;
  for (int attempt = 0; attempt < kClockReadingTries; ++attempt) {
    const Time before = now();
    const uint64_t clients = client_clock();
    const Time length = now() - before;
    if (length < shortest) {
      shortest = length;
      best = {before + length / 2, clients};
    }
  }
  return best;
}

// The client's clock may count anything. torch's counts the CPU's cycles, so its rate is measured.
void hand_back(const Buffer& buffer) {
  const ClockReading last = read_clocks();
  const long double rate =
      static_cast<long double>(last.clients - first_reading.clients) / (last.ours - first_reading.ours);
  for (const Stamp& stamp : buffer.stamps) {
    Time ours;
    std::memcpy(&ours, buffer.data + stamp.offset, sizeof ours);
    const bool has_ended = stamp.ends_at <= last.ours;
    const uint64_t clients = has_ended ? last.clients - static_cast<uint64_t>((last.ours - ours) * rate) : 0;
    std::memcpy(buffer.data + stamp.offset, &clients, sizeof clients);
  }
  return_buffer(/*context=*/nullptr, /*streamId=*/0, buffer.data, buffer.size, buffer.used);
}

bool add_buffer() {
  if (!request_buffer || setting("STANDIN_GPU_DROPS_RECORDS", 0)) return false;
  const Time start = now();
  flush_buffers(Flush::kCompleteBuffers);
  Buffer buffer;
  size_t most_records = 0;
  request_buffer(&buffer.data, &buffer.size, &most_records);
  if (!buffer.data || buffer.size < kSmallestBuffer) return false;
  buffers.push_back(buffer);
  report_overhead(CUPTI_ACTIVITY_OVERHEAD_ACTIVITY_BUFFER_REQUEST, start);
  return true;
}

}  // namespace

bool make_room_for_record(size_t bytes) {
  const bool fits = !buffers.empty() && buffers.back().used + bytes <= buffers.back().size;
  if (fits || add_buffer()) return true;
  ++dropped_records;
  return false;
}

void append_record(const void* record, size_t bytes, std::initializer_list<const void*> times, Time ends_at) {
  if (!make_room_for_record(bytes)) return;
  Buffer& buffer = buffers.back();
  std::memcpy(buffer.data + buffer.used, record, bytes);
  for (const void* field : times) {
    const size_t offset = static_cast<const char*>(field) - static_cast<const char*>(record);
    buffer.stamps.push_back({buffer.used + offset, ends_at});
  }
  buffer.used += bytes;
  buffer.complete_at = std::max(buffer.complete_at, ends_at);
}

void flush_buffers(Flush flush) {
  for (Buffer& buffer : std::exchange(buffers, {})) {
    if (flush == Flush::kForced || buffer.complete_at <= now()) {
      hand_back(buffer);
    } else {
      buffers.push_back(std::move(buffer));
    }
  }
}

extern "C" {

CUptiResult cuptiActivityRegisterCallbacks(CUpti_BuffersCallbackRequestFunc request,
                                           CUpti_BuffersCallbackCompleteFunc complete) {
  std::lock_guard hold(state_lock());
  request_buffer = request;
  return_buffer = complete;
  first_reading = read_clocks();
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityRegisterTimestampCallback(CUpti_TimestampCallbackFunc clock) {
  std::lock_guard hold(state_lock());
  client_clock = clock;
  first_reading = read_clocks();
  return CUPTI_SUCCESS;
}

// The attributes only tune CUPTI's own buffers, and the stand-in has none.
CUptiResult cuptiActivitySetAttribute(CUpti_ActivityAttribute, size_t* /*size*/, void* /*value*/) {
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityFlushAll(uint32_t flags) {
  if (!return_buffer) return CUPTI_ERROR_INVALID_OPERATION;
  std::lock_guard hold(state_lock());
  flush_buffers(flags & CUPTI_ACTIVITY_FLAG_FLUSH_FORCED ? Flush::kForced : Flush::kCompleteBuffers);
  return CUPTI_SUCCESS;
}

// The client calls these two while a buffer is handed back, when the lock is already held.

CUptiResult cuptiActivityGetNumDroppedRecords(CUcontext, uint32_t /*stream_id*/, size_t* out) {
  *out = std::exchange(dropped_records, 0);
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityGetNextRecord(uint8_t* buffer, size_t used, CUpti_Activity** record) {
  uint8_t* next = *record ? reinterpret_cast<uint8_t*>(*record) + record_size((*record)->kind) : buffer;
  if (next >= buffer + used) return CUPTI_ERROR_MAX_LIMIT_REACHED;
  *record = reinterpret_cast<CUpti_Activity*>(next);
  return CUPTI_SUCCESS;
}

}  // extern "C"
}  // namespace standin
