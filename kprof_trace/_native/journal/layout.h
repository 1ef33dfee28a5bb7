// The one definition of everything that the core, the operator recorder and Python share, in memory or in a file.
//
// Python takes these numbers from the core (see `bind_layout`), and only the core reads records. Raise kVersion when a
// change would make an older buffer file or an older build of the recorder be misread, and add a migration for the
// file.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>

#include "record/clock.h"

namespace kprof::journal {

constexpr int kVersion = 2;

// A process has up to four journals: a recording's, a flight recorder's, one for the operator log's values, and one
// for the CUDA graph that is being captured.
enum class Slot : int { kHeap, kRing, kValues, kCapture };

// A call's beginning and its end are a record each, so an end may come from another thread, or never.
enum class Phase : uint8_t { kBegin, kEnd, kComplete, kInstant };

// What a record is about. Buffer files hold these numbers, so new ones go at the end.
enum class Tag : uint8_t {
  kNone,         // the end of a call, or any record of version 1
  kFragment,     // a piece of the next record's description, if that is too long for a chunk. `number` is its offset
  kOperator,     // `number` is its autograd sequence number, or -1
  kTorchRange,   // a range that torch itself records
  kAnnotation,   // a range or a mark of `annotate` and `mark`. `number` is its thread
  kGc,           // a garbage collection. `number` is its thread
  kLine,         // a line of the user's code. `number` is its thread
  kCounter,      // `number` holds the bits of a double
  kStep,         // `number` is the step's
  kDeviceStep,   // the same step, as a GPU timed it
  kPause,        // the time for which the recording blocked the job between two steps
  kSave,         // the time for which the previous part was being saved beside the job
  kRuntimeCall,  // the lower half of `number` is its correlation id. The upper is its thread, or 0 for its chunk's
  kKernel,       // the lower half is the correlation id of its launch. The upper is added to its graph's node
  kValues,       // an operator's inputs or outputs. `number` is the id of its call
  kImport,       // a slow import of a module. `number` is its thread
  kStack,        // a sample of a Python stack, which is its name. `number` is its thread, and `stream` has StackFlags
  kReading,      // of the machine's state. `number` holds the bits of a double, and `stream` is a GPU's ordinal
  kEnding,       // how the job ended, if not as planned. `number` is its thread
  // In these, `stream` is 0 for the CPU, and otherwise a GPU's ordinal plus one.
  kAllocation,   // `call` is the address, and `number` the bytes, which are negative for a release. Its name is a line
  kTotals,       // after the allocation of the same time. `call` is the bytes in use, and `number` is described below
  kHeld,         // a tensor has `number` bytes at the address `call`. The upper byte of `stream` is what it is for
  kOutOfMemory,  // `number` is the bytes that were asked for
  kCapacity,     // of a device, in its arguments
  // These come from CUPTI. See cupti/translator.h.
  kCopy,        // `number` is as for a kernel
  kMemset,      // likewise
  kUnfinished,  // likewise. Work that had no times yet, whose own tag is `stream`
  kWait,        // `number` has a correlation id, and in its upper half the event that is waited for
  kCudaEvent,   // likewise. The call recorded that event on a stream
  kCuptiOverhead,
  kDelivery,   // all calls from before the time `number` are in the journal. `call` counts records that were dropped
  kGpuUnseen,  // the time for which another tool had the GPU's records
};

// The upper half of a kTotals' number is the memory that is reserved, and the lower half is the free part of the
// segments that are in use. Both are in this unit.
constexpr int64_t kTotalsUnit = 512;

enum StackFlags : uint16_t { kAsleep = 1, kMainThread = 2 };

struct Record {
  int64_t time;   // on the raw monotonic clock
  uint64_t call;  // pairs a beginning with its end: no other open call has it. For a complete slice it is the start
  int64_t number;
  uint16_t stream;
  Phase phase;
  Tag tag;
  uint16_t description = 0;  // where its name and arguments are in the chunk, in units of kUnit, or 0 if it has none
  uint16_t check = 0;        // tells it from a torn record, and from one of the chunk's earlier use

  static constexpr uint16_t kInFragments = 1;  // as `description`: the records before this one hold it

  bool is_of_gpu() const { return tag == Tag::kRuntimeCall || tag == Tag::kKernel || tag >= Tag::kCopy; }

  // Any other record is of its chunk's thread, unless it is a runtime call that says otherwise.
  bool has_thread() const {
    return tag == Tag::kAnnotation || tag == Tag::kGc || tag == Tag::kLine || tag == Tag::kImport ||
           tag == Tag::kStack || tag == Tag::kEnding;
  }

  uint16_t checksum(uint64_t serial) const {
    const uint64_t small = stream | uint64_t(phase) << 16 | uint64_t(tag) << 24 | uint64_t{description} << 32;
    uint64_t hash = serial;
    for (const uint64_t word : {uint64_t(time), call, uint64_t(number), small}) {
      hash = (hash ^ word) * 0x2545F4914F6CDD1D;
    }
    return static_cast<uint16_t>(hash >> 48);
  }
};

// One thread writes to a chunk at a time. Records grow from the front. Their descriptions (see description.h) grow from
// the back, each after its size as a uint32_t. So a chunk can be read by itself.
struct Chunk {
  static constexpr uint32_t kBytes = 1 << 18, kUnit = 4;
  static constexpr uint32_t kSamplers = UINT32_MAX;  // as `torch_thread`: the chunk has samples, and no events

  std::atomic<uint64_t> serial;     // which use of this memory it is; 0 between two uses
  std::atomic<uint32_t> published;  // how many records are complete
  uint32_t thread;                  // that began it
  std::atomic<int64_t> retired_at;  // when its writer lost it, or 0
  uint32_t torch_thread;            // torch's own number for the thread, or 0 if the core wrote the chunk
  uint32_t unused[9];

  Record* records() { return reinterpret_cast<Record*>(this + 1); }

  Record last() {
    const uint32_t count = published.load(std::memory_order_acquire);
    return count ? records()[count - 1] : Record{};
  }
};
static_assert(sizeof(Record) == 32 && sizeof(Chunk) == 64);

// The fields of a buffer file's header, in order. Times are on the raw clock.
#define KPROF_HEADER_FIELDS(FIELD)                                                                   \
  FIELD(capacity)        /* in chunks */                                                             \
  FIELD(used)            /* in chunks */                                                             \
  FIELD(unused)          /* keeps the later fields where version 1 has them */                       \
  FIELD(lost)            /* how many records could not be written */                                 \
  FIELD(keep_ns)         /* a ring needs a chunk for this long, */                                   \
  FIELD(needed_since)    /* and also if it was retired after this. A backup's was last saved then */ \
  FIELD(forgotten_until) /* every record after this is still here */                                 \
  FIELD(alive_at)        /* when the process last gave a sign of life */                             \
  FIELD(unix_offset)     /* from the raw clock to Unix time */                                       \
  FIELD(began_at)        /* when the file was made */                                                \
  FIELD(steps_since)     /* the steps that ended before this were taken back */                      \
  FIELD(steps_ended)     /* how many have */                                                         \
  FIELD(metadata_slot)   /* which of the two copies of the metadata is the newer */                  \
  FIELD(asked_steps)     /* how many steps another process wants a full recording of */              \
  FIELD(asker_seen_at)   /* when that process last gave a sign of life */                            \
  FIELD(answer)          /* how far that recording is */                                             \
  FIELD(gpu_asked_at)    /* when another process last asked for the GPU's records, */                \
  FIELD(gpu_given_for)   /* and the last such request that was met */

// A buffer file begins with this header, padded to the size of a chunk, and its chunks follow. Another process may read
// the file at any moment.
struct FileHeader {
  char magic[16];
#define KPROF_DECLARE(name) std::atomic<int64_t> name;
  KPROF_HEADER_FIELDS(KPROF_DECLARE)
#undef KPROF_DECLARE

  void forget_until(int64_t time) { forgotten_until = std::max(forgotten_until.load(), time); }

  // The heartbeat tells a later reader how long a job had hung before it was killed.
  void beat() {
    const int64_t before = raw_clock_ns();
    const std::chrono::nanoseconds unix_time = std::chrono::system_clock::now().time_since_epoch();
    const int64_t after = alive_at = raw_clock_ns();
    if (after - before < 20'000) unix_offset = unix_time.count() - (before + after) / 2;
  }
};

// The recorder tells Python of each watched operator (see torch/watch.h), and Python answers at its beginning.
enum class WatchEvent : int { kBegin, kEnd, kFailure };
enum class WatchAnswer : int { kIgnore, kFollow, kFollowAlone };  // alone means without the operators inside it

}  // namespace kprof::journal
