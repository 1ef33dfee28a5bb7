// Where the samplers of one recording write.
#pragma once

#include <mutex>

#include "journal/writer.h"

namespace kprof::sampling {

class Output {
 public:
  explicit Output(journal::Store& store) : store_(store) {}

  void write(journal::Record record, const journal::Description& description) {
    const std::lock_guard lock(mutex_);
    const auto describe = [&]() -> const journal::Description& { return description; };
    if (!is_closed_)
      writer_.write(store_, journal::Chunk::kSamplers, record, journal::Key(description.bytes), describe);
  }

  // `gauge` names a member of `model.machine.Gauge`, and `gpu` is the ordinal of the one that it is about.
  void add_reading(const char* gauge, int64_t start, int64_t end, double value, int gpu = 0) {
    const journal::Record record{end,
                                 static_cast<uint64_t>(start),
                                 bit_cast<int64_t>(value),
                                 static_cast<uint16_t>(gpu),
                                 journal::Phase::kComplete,
                                 journal::Tag::kReading};
    write(record, journal::Description(gauge));
  }

  // A sampler that was slow to stop must not write to the next recording.
  void close() {
    const std::lock_guard lock(mutex_);
    is_closed_ = true;
  }

 private:
  journal::Store& store_;
  std::mutex mutex_;
  journal::Writer writer_;
  bool is_closed_ = false;
};

}  // namespace kprof::sampling
