// The fields of CUPTI's activity records that we read. Declaring them here lets the core build with no CUDA toolkit.
//
// NVIDIA adds fields at the end of a record, so these have had one offset from CUDA 12.0 to 13.5. library.py refuses
// any other version, and tests/gpu/test_cupti_core.py checks them against the installed headers.
#pragma once

#include <cstdint>

namespace kprof::cupti {

enum class Kind : uint32_t {
  kCopy = 1,
  kMemset = 2,
  kDriverCall = 4,
  kRuntimeCall = 5,
  kKernel = 10,
  kOverhead = 17,
  kPeerCopy = 22,
  kEvent = 36,
  kSync = 38,
};

// Where a kernel, a copy or a memset ran.
struct Place {
  uint32_t device, context, stream;
};

struct Call {
  Kind kind;
  uint32_t callback;
  uint64_t start, end;
  uint32_t process, thread, correlation;
};

struct Kernel {
  Kind kind;
  uint16_t unread, registers;
  uint64_t unread2, start, end, unread3;
  Place place;
  int32_t grid[3], block[3], static_shared_bytes, dynamic_shared_bytes;
  uint32_t unread4[2], correlation;
  uint64_t unread5;
  const char* name;
  uint64_t unread6[4], graph_node;
  uint32_t unread7, graph;
};

struct Copy {
  Kind kind;
  uint8_t direction, source, target, unread;
  uint64_t bytes, start, end;
  Place place;
  uint32_t correlation;
  uint64_t unread2[2], graph_node;
  uint32_t graph;
};

struct PeerCopy {
  Kind kind;
  uint8_t direction, source, target, unread;
  uint64_t bytes, start, end;
  Place place;
  uint32_t unread2[4], correlation;
  uint64_t unread3, graph_node;
  uint32_t graph;
};

struct Memset {
  Kind kind;
  uint32_t unread;
  uint64_t bytes, start, end;
  Place place;
  uint32_t correlation;
  uint16_t unread2, memory;
  uint32_t unread3[3];
  uint64_t graph_node;
  uint32_t graph;
};

struct Sync {
  static constexpr uint32_t kNone = UINT32_MAX;  // as its stream or its event

  Kind kind;
  uint32_t type;
  uint64_t start, end;
  uint32_t correlation, context, stream, event;
};

// The host recorded an event on a stream.
struct Event {
  Kind kind;
  uint32_t correlation, context, stream, event;
};

struct Overhead {
  Kind kind;
  uint32_t type, unread[4];
  uint64_t start, end;
};

}  // namespace kprof::cupti
