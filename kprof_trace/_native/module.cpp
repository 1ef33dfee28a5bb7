#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include "python.h"

#ifdef __GLIBC__
#include <malloc.h>
#endif

namespace kprof {
namespace {

using Times = Input<int64_t>;

Intervals intervals(const Times& start, const Times& end, size_t size) {
  require(start.size() == size && end.size() == size, "columns do not match");
  return {span(start), span(end)};
}

template <class Work>
auto without_gil(Work work) {
  nb::gil_scoped_release release;
  return work();
}

// glibc hands freed columns back to the system at once, and faults them in again for the next step. That is a
// twentieth of a large conversion. This changes the whole process, so only our own commands may call it.
void keep_freed_memory() {
#ifdef __GLIBC__
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 256 << 20);
#endif
}

// NumPy takes several passes and temporary columns for each of these, and every stage calls them many times.
void bind_searches(nb::module_& module) {
  module.def("slices_of_kinds", [](Input<uint16_t> kind, Input<bool> instant, uint16_t wanted) {
    require(kind.size() == instant.size(), "columns do not match");
    const uint16_t* kinds = kind.data();
    const auto* instants = reinterpret_cast<const uint8_t*>(instant.data());
    const size_t size = kind.size();
    auto matches = [&](size_t row) { return ((kinds[row] & wanted) != 0) & (instants[row] == 0); };
    size_t count = 0;
    for (size_t row = 0; row < size; ++row) count += matches(row);
    Column<int64_t> rows(count);
    int64_t* found = rows.data();
    for (size_t row = 0, next = 0; next < count; ++row) {
      found[next] = static_cast<int64_t>(row);
      next += matches(row);
    }
    return to_numpy(std::move(rows));
  });
  module.def("number_rows", [](const std::vector<Times>& columns) {
    require(!columns.empty(), "there are no columns");
    Column<uint32_t> numbers(columns[0].size(), 0), firsts;
    for (const Times& column : columns) {
      require(column.size() == numbers.size(), "columns do not match");
      IdMap of_value, of_pair;
      uint32_t values = 0;
      firsts.set_size(0);
      for (uint32_t row = 0; row < numbers.size(); ++row) {
        uint32_t& value = of_value.at(column.data()[row]);
        if (value == kNone) value = values++;
        uint32_t& number = of_pair.at(uint64_t{numbers[row]} << 32 | value);
        if (number == kNone) {
          number = static_cast<uint32_t>(firsts.size());
          firsts.push_back(row);
        }
        numbers[row] = number;
      }
    }
    return nb::make_tuple(to_numpy(std::move(numbers)), to_numpy(std::move(firsts)));
  });
  module.def("distinct", [](Input<uint32_t> ids) {
    const Span<uint32_t> all = span(ids);
    uint32_t largest = 0;
    for (const uint32_t id : all) largest = std::max(largest, id);
    std::vector<uint8_t> seen(size_t{largest} + 1);
    for (const uint32_t id : all) seen[id] = 1;
    std::vector<uint32_t> found;
    for (size_t id = 0; id < seen.size(); ++id) {
      if (seen[id]) found.push_back(static_cast<uint32_t>(id));
    }
    return found;
  });
}

void bind_intervals(nb::module_& module) {
  module.def("time_order", [](Times start, Times end) {
    return to_numpy(without_gil([&] { return time_order(intervals(start, end, start.size())); }));
  });
  module.def("parents", [](Times group, Times start, Times end) {
    return to_numpy(without_gil([&] { return parents(span(group), intervals(start, end, group.size())); }));
  });
  module.def("innermost",
             [](Times group, Times start, Times end, Times query_group, Times query_start, Times query_end) {
               return to_numpy(without_gil([&] {
                 return innermost(span(group), intervals(start, end, group.size()), span(query_group),
                                  intervals(query_start, query_end, query_group.size()));
               }));
             });
  using LaneList = std::vector<std::pair<uint32_t, int64_t>>;
  module.def("assign_lanes", [](Times start, Times end, Input<uint32_t> track, Input<uint32_t> order,
                                const LaneList& earlier) {
    require(track.size() == order.size(), "columns do not match");
    std::vector<Lanes::Lane> known;
    for (const auto& [id, busy_until] : earlier) known.push_back({id, busy_until});
    Lanes result =
        without_gil([&] { return assign_lanes(intervals(start, end, track.size()), span(track), span(order), known); });
    LaneList lanes;
    for (const auto& lane : result.lanes) lanes.emplace_back(lane.track, lane.end);
    return nb::make_tuple(to_numpy(std::move(result.lane_of_row)), lanes);
  });
}

}  // namespace
}  // namespace kprof

NB_MODULE(_kprof_native, module) {
  nb::set_leak_warnings(false);  // a trace that a daemon thread holds at exit is no leak
  module.def("keep_freed_memory", &kprof::keep_freed_memory);
  kprof::bind_pool(module);
  kprof::bind_searches(module);
  kprof::bind_intervals(module);
  kprof::bind_formats(module);
  kprof::bind_annotations(module);
  kprof::bind_signals(module);
  kprof::bind_collections(module);
  kprof::bind_flight(module);
  kprof::bind_lines(module);
  kprof::bind_replay(module);
}
