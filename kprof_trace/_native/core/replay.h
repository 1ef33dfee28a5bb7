// A graph of moments, in which each must wait for those that have an edge to it.
#pragma once

#include <cstdint>
#include <vector>

#include "core/column.h"

namespace kprof {

// An edge's `least` is the least time that it takes. Of a moment's edges, the one that allowed it last is binding, and
// takes all the time that was measured. So a replay with no change gives the measured times.
class Replay {
 public:
  Replay(Span<int64_t> time, Span<int32_t> source, Span<int32_t> target, Span<int64_t> least);

  // Returns the binding edges that lead to a moment, in order.
  Column<int32_t> path_to(uint32_t moment) const;
  // Returns each moment's time after the first moment's, once these edges take so much longer.
  Column<int64_t> run(Span<int32_t> edges, Span<int64_t> changes) const;
  size_t edge_count() const { return source_.size(); }
  size_t moment_count() const { return time_.size(); }

 private:
  uint32_t edge_to_drop(int32_t moment, const std::vector<bool>& done) const;
  void put_in_order(Span<int32_t> target);
  void bind(Span<int64_t> least);

  std::vector<int64_t> time_, weight_;
  std::vector<int32_t> source_, binding_, order_;
  std::vector<uint32_t> first_in_, in_;  // each moment's edges are in_[first_in_[moment] .. first_in_[moment + 1])
  std::vector<bool> dropped_;            // it would close a cycle
};

}  // namespace kprof
