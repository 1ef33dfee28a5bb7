// Streams and events.
//
// No thread plays the device. Work is given its start and end on the real clock when it is queued, so a query compares
// a known time with the present, and a wait sleeps until that time.
#pragma once

#include <cuda.h>

#include <deque>
#include <memory>
#include <vector>

#include "core/contexts.h"
#include "cuda/work.h"

namespace standin {

struct Capture;

constexpr int kLeastStreamPriority = 0;
constexpr int kGreatestStreamPriority = -5;

struct Stream {
  int device = 0;
  uint32_t id = 0;
  bool is_blocking = true;  // it waits for the default stream, and that waits for it
  int priority = kLeastStreamPriority;
  Time free_at = 0;
  std::deque<Time> queued_ends = {};  // of the work that fills its launch queue
  std::shared_ptr<Capture> capture = {};
  std::vector<size_t> leaves = {};  // during a capture, the nodes that the next one follows

  bool is_default() const { return this == context_of(device).default_stream; }
};

struct Event {
  int device = 0;
  uint32_t id = 0;
  bool is_timed = true;
  uint64_t record_number = 0;  // counts the records of all events from 1
  Time done_at = 0;
  std::shared_ptr<Capture> capture = {};  // if it was last recorded in one
  std::vector<size_t> leaves = {};        // the nodes that it then followed

  bool was_recorded() const { return record_number != 0; }
};

uint32_t new_stream_id();
Stream* create_stream(Context& context, unsigned flags, int priority);
Stream& stream_of(CUstream handle);

// Queues work, or adds it to the stream's capture. Returns when it will end, or 0 if it was captured.
Time submit(Stream& stream, Work work);

// These are the steps of `submit`, for those that place work themselves.
Time earliest_start(const Stream& stream);
Time time_to_run(const Work& work);  // at the present clock
void occupy(Stream& stream, Time start, Time end);
void perform(const Work& work, const Placement& where);
bool launches_block();  // under CUDA_LAUNCH_BLOCKING

// A query is a synchronisation that does not wait.
enum class Sync { kQuery, kWait };

}  // namespace standin
