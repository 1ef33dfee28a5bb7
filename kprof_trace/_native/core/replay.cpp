#include "core/replay.h"

#include <algorithm>
#include <numeric>
#include <unordered_map>

namespace kprof {
namespace {

// Sorts edges by one of their ends. Returns where each moment's begin, and fills in the edges.
std::vector<uint32_t> index_edges(const int32_t* end, size_t edges, size_t moments, std::vector<uint32_t>& sorted) {
  std::vector<uint32_t> first(moments + 1);
  for (size_t edge = 0; edge < edges; ++edge) ++first[end[edge] + 1];
  std::partial_sum(first.begin(), first.end(), first.begin());
  std::vector<uint32_t> next = first;
  sorted.resize(edges);
  for (uint32_t edge = 0; edge < edges; ++edge) sorted[next[end[edge]]++] = edge;
  return first;
}

}  // namespace

Replay::Replay(Span<int64_t> time, Span<int32_t> source, Span<int32_t> target, Span<int64_t> least)
    : time_(time.begin(), time.end()),
      weight_(source.size),
      source_(source.begin(), source.end()),
      binding_(time.size, -1),
      dropped_(source.size) {
  first_in_ = index_edges(target.begin(), target.size, time.size, in_);
  put_in_order(target);
  bind(least);
}

// Walks back from a moment that cannot come, to a cycle. Returns the edge of that which points furthest back in time.
uint32_t Replay::edge_to_drop(int32_t moment, const std::vector<bool>& done) const {
  std::unordered_map<int32_t, uint32_t> waits_on;
  while (!waits_on.count(moment)) {
    uint32_t at = first_in_[moment];
    while (dropped_[in_[at]] || done[source_[in_[at]]]) ++at;
    waits_on[moment] = in_[at];
    moment = source_[in_[at]];
  }
  std::pair<int64_t, uint32_t> worst{INT64_MIN, 0};
  int32_t on_cycle = moment;
  do {
    const uint32_t edge = waits_on[on_cycle];
    worst = std::max(worst, {time_[source_[edge]] - time_[on_cycle], edge});
    on_cycle = source_[edge];
  } while (on_cycle != moment);
  return worst.second;
}

// Clocks differ, so an edge may point back in time. That, or a wrong guess, can close a cycle.
void Replay::put_in_order(Span<int32_t> target) {
  const size_t count = time_.size();
  std::vector<uint32_t> out, waiting(count);
  const std::vector<uint32_t> first_out = index_edges(source_.data(), source_.size(), count, out);
  std::vector<bool> done(count);
  std::vector<int32_t> ready, by_time;
  for (size_t moment = 0; moment < count; ++moment) {
    waiting[moment] = first_in_[moment + 1] - first_in_[moment];
    if (!waiting[moment]) ready.push_back(static_cast<int32_t>(moment));
  }
  for (size_t earliest = 0; order_.size() < count;) {
    if (ready.empty()) {
      if (by_time.empty()) {
        by_time.resize(count);
        std::iota(by_time.begin(), by_time.end(), 0);
        std::stable_sort(by_time.begin(), by_time.end(), [&](int32_t a, int32_t b) { return time_[a] < time_[b]; });
      }
      while (done[by_time[earliest]]) ++earliest;
      const uint32_t edge = edge_to_drop(by_time[earliest], done);
      dropped_[edge] = true;
      if (--waiting[target[edge]]) continue;
      ready.push_back(target[edge]);
    }
    const int32_t moment = ready.back();
    ready.pop_back();
    done[moment] = true;
    order_.push_back(moment);
    for (uint32_t at = first_out[moment]; at < first_out[moment + 1]; ++at) {
      if (!dropped_[out[at]] && !--waiting[target[out[at]]]) ready.push_back(target[out[at]]);
    }
  }
}

void Replay::bind(Span<int64_t> least) {
  for (size_t moment = 0; moment < time_.size(); ++moment) {
    int64_t latest = INT64_MIN;
    int32_t& binding = binding_[moment];
    for (uint32_t at = first_in_[moment]; at < first_in_[moment + 1]; ++at) {
      const uint32_t edge = in_[at];
      if (dropped_[edge]) continue;
      const int64_t from = time_[source_[edge]];
      weight_[edge] = std::min(least[edge], time_[moment] - from);
      if (from + weight_[edge] > latest) {  // of equals, the first edge wins
        latest = from + weight_[edge];
        binding = static_cast<int32_t>(edge);
      }
    }
    if (binding >= 0) weight_[binding] = time_[moment] - time_[source_[binding]];
  }
}

Column<int32_t> Replay::path_to(uint32_t moment) const {
  Column<int32_t> path;
  for (int32_t edge = binding_[moment]; edge >= 0; edge = binding_[source_[edge]]) path.push_back(edge);
  std::reverse(path.begin(), path.end());
  return path;
}

Column<int64_t> Replay::run(Span<int32_t> edges, Span<int64_t> changes) const {
  // The sums are of floats, because a change may be of any size. Times count from the first, so they stay exact.
  std::vector<double> weight(weight_.begin(), weight_.end()), time(time_.size());
  for (size_t at = 0; at < edges.size; ++at) weight[edges[at]] += static_cast<double>(changes[at]);
  const int64_t origin = time_.empty() ? 0 : time_[0];
  Column<int64_t> result(time_.size());
  for (const int32_t moment : order_) {
    double latest = binding_[moment] < 0 ? static_cast<double>(time_[moment] - origin) : 0;
    for (uint32_t at = first_in_[moment]; at < first_in_[moment + 1]; ++at) {
      if (!dropped_[in_[at]]) latest = std::max(latest, time[source_[in_[at]]] + weight[in_[at]]);
    }
    time[moment] = latest;
    result[moment] = static_cast<int64_t>(std::min(latest, 0x1p62));
  }
  return result;
}

}  // namespace kprof
