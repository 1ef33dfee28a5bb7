// Sweeps over intervals: time order, lanes, and what encloses what.
#pragma once

#include <vector>

#include "core/column.h"

namespace kprof {

// Perfetto stops nesting at 512.
constexpr size_t kMaxLaneDepth = 500;

struct Intervals {
  Span<int64_t> start, end;
  size_t size() const { return start.size; }
};

// Returns the rows by start, longest first, then by row: the order in which slices begin.
Column<uint32_t> time_order(Intervals intervals);

// Spreads each track's slices over lanes in which they nest properly.
struct Lanes {
  struct Lane {
    uint32_t track;
    int64_t end;  // of its last slice
  };
  std::vector<Lane> lanes;
  Column<uint32_t> lane_of_row;
};

// `earlier` are lanes that already hold slices. They keep their indices, and take only slices
// that start once those are over.
Lanes assign_lanes(Intervals intervals, Span<uint32_t> track, Span<uint32_t> order, std::vector<Lanes::Lane> earlier);

// For each query, returns the row of the last-begun interval of its group that contains it, or -1.
Column<int32_t> innermost(Span<int64_t> group, Intervals intervals, Span<int64_t> query_group, Intervals queries);

// For each interval, returns the row of the innermost other interval of its group around it, or -1.
Column<int32_t> parents(Span<int64_t> group, Intervals intervals);

}  // namespace kprof
