// Follows a very large event or value as its bytes arrive, far more cheaply than parsing it again.
#pragma once

#include "json/json_cursor.h"

namespace kprof {

class UnitWatch {
 public:
  // Given all of the unit so far, returns whether a parser could now finish it or refuse it.
  bool may_be_decided(std::string_view unit) {
    while (seen_ < unit.size()) {
      const char byte = unit[seen_++];
      if (seen_ - last_mark_ > kMaxStringBytes + 2) return true;
      if (in_string_) {
        in_string_ = byte != '"';
        seen_ += byte == '\\';
      } else if (byte == '"') {
        in_string_ = true;
        last_mark_ = seen_;
      } else if (byte == '[' || byte == '{') {
        if (++depth_ > kMaxDepth) return true;
      } else if (byte == ']' || byte == '}') {
        if (--depth_ <= 0) return true;
      } else if (byte == ',') {
        if (!depth_) return true;
        last_mark_ = seen_;
      }
    }
    return false;
  }

 private:
  size_t seen_ = 0, last_mark_ = 0;
  int depth_ = 0;
  bool in_string_ = false;
};

}  // namespace kprof
