// Writes allocations to a journal, from whichever thread makes them.
#pragma once

#include "journal/writer.h"

namespace kprof::allocations {

using journal::Description;
using journal::Key;
using journal::Phase;
using journal::Record;
using journal::Tag;

constexpr uint16_t kHost = 0;  // a GPU's number is its ordinal plus one

// The core's `own_line`, or null.
using LineReader = uint64_t (*)(char* text, size_t room);

inline std::atomic<journal::Store*> store = nullptr;  // null while nothing records
inline LineReader read_line = nullptr;

// The destructor of another thread-local object may free a tensor after this thread's own writer has gone.
template <class Describe>
void write(Record record, Key key, Describe describe) noexcept {
  static thread_local bool has_ended = false;
  struct Own {
    journal::Writer writer;
    ~Own() { has_ended = true; }
  };
  journal::Store* const into = store;
  if (!into) return;
  bool is_kept = false;
  try {
    constexpr uint32_t kNotTheCore = 1;  // as a chunk's `torch_thread`
    if (has_ended) {
      is_kept = journal::Writer().write(*into, kNotTheCore, record, key, describe);
    } else {
      static thread_local Own own;
      is_kept = own.writer.write(*into, kNotTheCore, record, key, describe);
    }
  } catch (...) {
  }
  if (!is_kept) into->count_loss();
}

inline void write(Record record) noexcept {
  write(record, Key(), [] { return Description(); });
}

inline Description own_line() {
  char text[1024] = "";
  if (read_line) read_line(text, sizeof text);
  return Description(text);
}

// A device's changes have distinct times, by which their totals are joined to them. The caller holds its lock.
class DeviceLog {
 public:
  int64_t next_time() { return time_ = std::max(raw_clock_ns(), time_ + 1); }
  int64_t last_time() const { return time_; }

 private:
  int64_t time_ = 0;
};

inline void write_change(int64_t time, uint16_t device, uintptr_t address, int64_t bytes) noexcept {
  Key key;
  if (const uint64_t line = bytes > 0 && read_line ? read_line(nullptr, 0) : 0) key.add(line);
  write({time, address, bytes, device, Phase::kInstant, Tag::kAllocation}, key, own_line);
}

inline void write_totals(int64_t time, uint16_t device, int64_t allocated, int64_t reserved, int64_t split) noexcept {
  const int64_t both = reserved / journal::kTotalsUnit << 32 | split / journal::kTotalsUnit;
  write({time, static_cast<uint64_t>(allocated), both, device, Phase::kInstant, Tag::kTotals});
}

// Its arguments are those of `OutOfMemory` in model/memory.py.
inline void write_failure(uint16_t device, int64_t bytes,
                          std::initializer_list<std::pair<const char*, int64_t>> figures) {
  Description description = own_line();
  for (const auto& [name, value] : figures) description.add(name, Type::kInt, value);
  const Record record{raw_clock_ns(), 0, bytes, device, Phase::kInstant, Tag::kOutOfMemory};
  write(record, Key(description.bytes), [&] { return description; });
}

}  // namespace kprof::allocations
