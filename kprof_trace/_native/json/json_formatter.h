// Formats a part as Chrome trace events.
#pragma once

#include <string>

#include "core/part.h"

namespace kprof {

void append_object(std::string& out, const Pool& pool, const Arguments& arguments);

class JsonFormatter {
 public:
  struct Thread {
    std::string ids;   // "pid":1,"tid":2
    uint32_t counter;  // the text that names its samples
  };

  // The part's track columns index `threads`. Times are written relative to `base`. Each flow
  // event names its slice by number, which counts on from `first_number`, because a time alone
  // cannot tell slices that start together apart.
  JsonFormatter(const Pool& pool, PartView part, Span<uint32_t> order, std::vector<Thread> threads, int64_t base,
                int64_t first_number, int64_t first_flow);

  // Returns the next events, each after a comma, a little over `size` bytes of them. Empty at the end.
  std::string_view next(size_t size);

 private:
  void slice(uint32_t row);
  void flow(uint32_t row, int64_t id, bool outgoing);
  void sample(size_t index);
  void open(std::string_view phase, uint32_t track, int64_t time);
  void microseconds(int64_t nanoseconds);

  const Pool& pool_;
  const PartView part_;
  const Span<uint32_t> order_;
  const std::vector<Thread> threads_;
  const int64_t base_, first_number_, first_flow_;
  Column<uint32_t> position_;  // of each row in `order_`
  size_t next_event_ = 0, next_arrow_ = 0, next_link_ = 0, next_sample_ = 0;
  Arguments arguments_;
  std::string out_;
};

}  // namespace kprof
