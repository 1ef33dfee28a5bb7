// Where a journal's chunks come from.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <new>

#include "record/journal.h"

namespace kprof::journal {

// Grows for as long as threads write. One reader drains it meanwhile.
class Heap {
 public:
  std::atomic<uint64_t> session{0};  // each chunk's serial

  Chunk* claim(uint32_t torch_thread) {
    void* memory = mmap(nullptr, Chunk::kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) return nullptr;
    auto* chunk = new (memory) Chunk{{session.load()}, {0}, this_thread_id(), {0}, torch_thread, 0, fresh_.load(), {}};
    while (!fresh_.compare_exchange_weak(chunk->next, chunk)) {
    }
    return chunk;
  }

  // Calls `read(chunk, first, stop)` for each run of this session's new records, and frees what nobody needs any more.
  template <class Read>
  void drain(Read read) {
    for (Chunk* chunk = fresh_.exchange(nullptr); chunk;) {
      Chunk* rest = std::exchange(chunk->next, known_);
      known_ = std::exchange(chunk, rest);
    }
    for (Chunk** place = &known_; Chunk* chunk = *place;) {
      const bool is_retired = chunk->retired_at.load(std::memory_order_acquire);
      const uint32_t stop = chunk->published.load(std::memory_order_acquire);
      if (chunk->serial == session && stop > chunk->drained) read(chunk, chunk->drained, stop);
      chunk->drained = stop;
      if (is_retired) {
        *place = chunk->next;
        munmap(chunk, Chunk::kBytes);
      } else {
        place = &chunk->next;
      }
    }
  }

 private:
  std::atomic<Chunk*> fresh_{nullptr};
  Chunk* known_ = nullptr;
};

// The start of a flight recorder's file, whose chunks follow and are used again and again. capture/flight/layout.py
// has the rest of this header. Another process may read the file at any moment.
struct Ring {
  char magic[16];
  uint64_t capacity;  // chunks
  std::atomic<uint64_t> used, last_serial, lost;
  int64_t keep_ns;                       // a chunk is needed for this long,
  std::atomic<int64_t> needed_since;     // and also if it was retired after this
  std::atomic<int64_t> forgotten_until;  // every record after this is still here
  std::atomic<int64_t> alive_at;         // when its process last gave a sign of life
  std::atomic<int64_t> unix_offset;      // of the raw clock

  Chunk* claim(uint32_t torch_thread) {
    constexpr uint64_t kLeastUsed = 32;  // so that a reader has time to copy what is needed when it begins
    Chunk* chunk = used < kLeastUsed ? nullptr : reuse(std::min(needed_since.load(), raw_clock_ns() - keep_ns));
    if (!chunk) chunk = take_unused();
    if (!chunk) chunk = reuse(INT64_MAX);
    if (!chunk) return nullptr;
#ifdef MADV_POPULATE_WRITE  // one call costs much less than a fault for each page
    madvise(chunk, Chunk::kBytes, MADV_POPULATE_WRITE);
#endif
    chunk->serial = 0;
    chunk->published = 0;
    chunk->thread = this_thread_id(), chunk->torch_thread = torch_thread;
    chunk->serial = ++last_serial;
    return chunk;
  }

 private:
  Chunk* at(uint64_t index) {
    return reinterpret_cast<Chunk*>(reinterpret_cast<char*>(this) + (index + 1) * Chunk::kBytes);
  }

  Chunk* take_unused() {
    for (uint64_t index = used; index < capacity;) {
      if (used.compare_exchange_weak(index, index + 1)) return at(index);
    }
    return nullptr;
  }

  // Takes the chunk that was retired first, if that was before `limit`.
  Chunk* reuse(int64_t limit) {
    for (;;) {
      Chunk* oldest = nullptr;
      int64_t earliest = limit;
      for (uint64_t index = 0, count = used; index < count; ++index) {
        if (const int64_t time = at(index)->retired_at; time && time < earliest) oldest = at(index), earliest = time;
      }
      if (!oldest) return nullptr;
      if (!oldest->retired_at.compare_exchange_strong(earliest, 0)) continue;
      const uint32_t count = oldest->published;
      const int64_t last = count ? oldest->records()[count - 1].time : 0;
      for (int64_t known = forgotten_until; known < last && !forgotten_until.compare_exchange_weak(known, last);) {
      }
      return oldest;
    }
  }
};

}  // namespace kprof::journal
