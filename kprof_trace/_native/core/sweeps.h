// Sweeps that turn intervals into a function of time. In NumPy each would sort both ends of every interval together.
#pragma once

#include <cmath>
#include <queue>

#include "core/intervals.h"

namespace kprof {

struct Layered {
  Column<int64_t> start, end;
  Column<uint8_t> layer;
};

// Returns adjacent intervals from the first start to the last end. Each has the lowest layer that covers it, or else
// `uncovered`, and differs in that from its neighbours. Layers are below 64.
inline Layered flatten(Intervals intervals, Span<uint8_t> layer, uint8_t uncovered) {
  Layered found;
  int64_t covered_until[64] = {}, now = 0;
  uint64_t open = 0;  // a bit for each layer that may cover `now`
  const auto add = [&](int64_t end, uint8_t winner) {
    if (const size_t count = found.end.size(); count && found.layer[count - 1] == winner) {
      found.end[count - 1] = end;
    } else {
      found.start.push_back(now), found.end.push_back(end), found.layer.push_back(winner);
    }
    now = end;
  };
  const auto add_covered = [&](int64_t until) {
    while (open && now < until) {
      const int lowest = __builtin_ctzll(open);
      if (covered_until[lowest] > now) add(std::min(covered_until[lowest], until), lowest);
      if (covered_until[lowest] <= now) open &= open - 1;
    }
  };
  bool has_begun = false;
  for (const uint32_t row : time_order(intervals)) {
    const int64_t start = intervals.start[row], end = intervals.end[row];
    if (end <= start) continue;
    if (!std::exchange(has_begun, true)) now = start;
    add_covered(start);
    if (now < start) add(start, uncovered);
    const int own = layer[row] & 63;
    covered_until[own] = open >> own & 1 ? std::max(covered_until[own], end) : end;
    open |= uint64_t{1} << own;
  }
  add_covered(INT64_MAX);
  return found;
}

struct RunningTotal {
  Column<int64_t> time;
  Column<double> total;
};

// Keeps three digits, and whole numbers from 100 on. More would be noise, and would not compress.
inline double to_three_digits(double value) {
  double scale = 1;
  while (value * scale < 100 && scale < 1e8) scale *= 10;
  return std::rint(value * scale) / scale;
}

// Returns each time at which the rounded sum of the running intervals' rates changes, and that sum. Rates are below
// 2^30.
inline RunningTotal running_total(Intervals intervals, Span<double> rate) {
  constexpr double kScale = 1 << 20;  // rates are summed as integers, so that the total returns to exactly zero
  using Ending = std::pair<int64_t, int64_t>;
  std::priority_queue<Ending, std::vector<Ending>, std::greater<>> running;
  const Column<uint32_t> order = time_order(intervals);
  RunningTotal found;
  int64_t total = 0;
  for (size_t next = 0; next < order.size() || !running.empty();) {
    const int64_t next_start = next < order.size() ? intervals.start[order[next]] : INT64_MAX;
    const int64_t now = running.empty() ? next_start : std::min(next_start, running.top().first);
    for (; next < order.size() && intervals.start[order[next]] == now; ++next) {
      const auto scaled = static_cast<int64_t>(std::rint(rate[order[next]] * kScale));
      total += scaled, running.emplace(intervals.end[order[next]], scaled);
    }
    for (; !running.empty() && running.top().first <= now; running.pop()) total -= running.top().second;
    const double rounded = total ? to_three_digits(total / kScale) : 0;
    const size_t count = found.total.size();
    if (!count || found.total[count - 1] != rounded) found.time.push_back(now), found.total.push_back(rounded);
  }
  return found;
}

}  // namespace kprof
