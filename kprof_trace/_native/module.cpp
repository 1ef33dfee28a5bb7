#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include <functional>
#include <numeric>

#include "core/sweeps.h"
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

// glibc hands freed columns back to the system at once, and faults them in again for the next step. Columns of
// 4 MiB and more still go back, since huge pages make their faults cheap, and kept they would add to the peak.
// This changes the whole process, so only our own commands may call it.
void keep_freed_memory() {
#ifdef __GLIBC__
  mallopt(M_MMAP_THRESHOLD, 4 << 20);
  mallopt(M_TRIM_THRESHOLD, 16 << 20);
#endif
}

// The allocator keeps what is freed below a block that is still in use.
void return_freed_memory() {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

// Numbers small natural numbers in the order in which they are given.
class FirstUse {
 public:
  explicit FirstUse(Span<uint32_t> all) {
    const uint32_t largest = all.size ? *std::max_element(all.begin(), all.end()) : 0;
    require(largest <= INT32_MAX, "an id is negative");
    numbers_.assign(size_t{largest} + 1, -1);
  }

  int32_t operator()(uint32_t id) {
    if (numbers_[id] < 0) {
      numbers_[id] = static_cast<int32_t>(ids.size());
      ids.push_back(id);
    }
    return numbers_[id];
  }

  Column<int64_t> ids;  // by their numbers

 private:
  std::vector<int32_t> numbers_;
};

// NumPy takes several passes and temporary columns for each of these, and every stage calls them many times.
void bind_searches(nb::module_& module) {
  module.def("slices_of_kinds", [](Input<uint32_t> kind, Input<bool> instant, uint32_t wanted) {
    require(kind.size() == instant.size(), "columns do not match");
    const uint32_t* kinds = kind.data();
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
      const int64_t* cells = column.data();
      if (firsts.size() && std::all_of(cells, cells + column.size(), [&](int64_t cell) { return cell == *cells; }))
        continue;
      IdMap of_value, of_pair;
      uint32_t values = 0;
      firsts.set_size(0);
      for (uint32_t row = 0; row < numbers.size(); ++row) {
        uint32_t& value = of_value.at(cells[row]);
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
  module.def("number_by_first_use", [](Input<uint32_t> ids) {
    FirstUse numbering(span(ids));
    Column<int32_t> numbers(ids.size());
    std::transform(span(ids).begin(), span(ids).end(), numbers.begin(), std::ref(numbering));
    return nb::make_tuple(to_numpy(std::move(numbers)), to_numpy(std::move(numbering.ids)));
  });
  module.def("grouped", [](Input<uint32_t> ids, Input<uint32_t> rows) {
    FirstUse numbering(span(ids));
    Column<int64_t> sizes;
    for (const uint32_t row : span(rows)) {
      require(row < ids.size(), "no such row");
      const size_t group = numbering(ids.data()[row]);
      if (group == sizes.size()) sizes.push_back(0);
      ++sizes[group];
    }
    Column<int64_t> next(sizes.size());
    std::exclusive_scan(sizes.begin(), sizes.end(), next.begin(), int64_t{0});
    Column<uint32_t> sorted(rows.size());
    for (const uint32_t row : span(rows)) sorted[next[numbering(ids.data()[row])]++] = row;
    return nb::make_tuple(to_numpy(std::move(sorted)), to_numpy(std::move(sizes)));
  });
  module.def("inverse", [](Input<uint32_t> order) {
    Column<int32_t> places(order.size());
    for (size_t place = 0; place < order.size(); ++place) {
      require(order.data()[place] < order.size(), "no such row");
      places[order.data()[place]] = static_cast<int32_t>(place);
    }
    return to_numpy(std::move(places));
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
  module.def("flatten", [](Times start, Times end, Input<uint8_t> layer, uint8_t uncovered) {
    Layered found = without_gil([&] { return flatten(intervals(start, end, layer.size()), span(layer), uncovered); });
    return nb::make_tuple(to_numpy(std::move(found.start)), to_numpy(std::move(found.end)),
                          to_numpy(std::move(found.layer)));
  });
  module.def("running_total", [](Times start, Times end, Input<double> rate) {
    RunningTotal found = without_gil([&] { return running_total(intervals(start, end, rate.size()), span(rate)); });
    return nb::make_tuple(to_numpy(std::move(found.time)), to_numpy(std::move(found.total)));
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
  module.def("return_freed_memory", &kprof::return_freed_memory, nb::call_guard<nb::gil_scoped_release>());
  kprof::bind_pool(module);
  kprof::bind_searches(module);
  kprof::bind_intervals(module);
  kprof::bind_formats(module);
  kprof::bind_annotations(module);
  kprof::bind_signals(module);
  kprof::bind_journals(module);
  kprof::bind_lines(module);
  kprof::bind_sampling(module);
  kprof::bind_cupti(module);
  kprof::bind_imports(module);
  kprof::bind_kineto_log(module);
  kprof::bind_simulator(module);
}
