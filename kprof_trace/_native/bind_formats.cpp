#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unordered_map.h>
#include <nanobind/stl/vector.h>

#include "core/torch_ranges.h"
#include "json/json_formatter.h"
#include "json/json_scanner.h"
#include "json/json_tables.h"
#include "perfetto/packet_decoder.h"
#include "perfetto/packet_encoder.h"
#include "python.h"
#include "snapshot/replay.h"
#include "xspace/xspace_decoder.h"

namespace kprof {
namespace {

nb::bytes to_bytes(std::string_view bytes) { return nb::bytes(bytes.data(), bytes.size()); }

// A reader or writer together with the pool that it works on, which Python keeps alive.
template <class Worker>
struct Bound {
  template <class... Rest>
  explicit Bound(Pool& pool, Rest&&... rest) : pool(pool), worker(pool, std::forward<Rest>(rest)...) {}
  Pool& pool;
  Worker worker;
};

template <class T>
void borrow(Span<T>& column, nb::handle array) {
  column = span(nb::cast<Input<T>>(array, false));
}

// The arrays must outlive the view.
PartView view(const nb::dict& columns, size_t ordered) {
  PartView part;
  for_each_column(part, [&](const char* name, auto& column) { borrow(column, columns[name]); });
  auto equal = [](size_t first, auto... rest) { return ((first == rest.size) && ...); };
  require(equal(ordered, part.start, part.end, part.name, part.category, part.track, part.args, part.instant) &&
              equal(part.arrow_source.size, part.arrow_target) &&
              equal(part.link_row.size, part.link_id, part.link_outgoing) &&
              equal(part.sample_time.size, part.sample_track, part.sample_value),
          "columns do not match");
  return part;
}

template <class Writer>
nb::bytes next_chunk(Bound<Writer>& bound, size_t size) {
  return to_bytes(alone(bound.pool, [&] { return bound.worker.next(size); }));
}

nb::dict scan_result(JsonScanner& scanner) {
  CompleteEvents& complete = scanner.events.complete;
  OtherEvents& other = scanner.events.other;
  auto take = [](auto&... columns) { return nb::make_tuple(to_numpy(std::move(columns))...); };
  auto tally = [](const JsonScanner::Tally& counted) { return nb::make_tuple(counted.count, counted.first); };
  nb::list members;
  for (const auto& member : scanner.members)
    members.append(nb::make_tuple(member.key, member.json, member.flags, member.position));
  nb::dict result;
  result["complete"] =
      take(complete.start, complete.end, complete.name, complete.category, complete.thread, complete.args);
  result["other"] = take(other.phase, other.time, other.value, other.position, other.name, other.category, other.thread,
                         other.args, other.flags, other.preceding);
  result["threads"] = nb::cast(scanner.events.threads);
  result["members"] = members;
  result["lost_events"] = tally(scanner.lost_events);
  result["damaged_spans"] = tally(scanner.damaged_spans);
  result["stray_commas"] = tally(scanner.stray_commas);
  result["non_events"] = tally(scanner.non_events);
  result["truncated"] = tally(scanner.truncated);
  return result;
}

void bind_json(nb::module_& module) {
  using Scanner = Bound<JsonScanner>;
  nb::class_<Scanner>(module, "JsonScanner")
      .def(nb::init<Pool&, bool>(), nb::keep_alive<1, 2>())
      .def("feed",
           [](Scanner& self, nb::bytes chunk) {
             const std::string_view bytes(chunk.c_str(), chunk.size());
             alone(self.pool, [&] {
               std::copy(bytes.begin(), bytes.end(), self.worker.reserve(bytes.size()));
               self.worker.feed(bytes.size());
             });
           })
      .def("finish", [](Scanner& self) {
        alone(self.pool, [&] { self.worker.finish(); });
        return scan_result(self.worker);
      });

  using Formatter = Bound<JsonFormatter>;
  using Threads = std::vector<std::pair<std::string, uint32_t>>;
  nb::class_<Formatter>(module, "JsonFormatter")
      .def(
          "__init__",
          [](Formatter* self, Pool& pool, nb::dict columns, Input<uint32_t> order, const Threads& threads, int64_t base,
             int64_t first_number, int64_t first_flow) {
            std::vector<JsonFormatter::Thread> listed;
            for (const auto& [ids, counter] : threads) listed.push_back({ids, counter});
            new (self) Formatter(pool, view(columns, order.size()), span(order), std::move(listed), base, first_number,
                                 first_flow);
          },
          nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>(), nb::keep_alive<1, 4>())
      .def("next", &next_chunk<JsonFormatter>);
}

void bind_json_tables(nb::module_& module) {
  using Tables = Bound<JsonTables>;
  using Paths = std::vector<std::string>;
  nb::class_<Tables>(module, "JsonTables")
      .def(
          "__init__",
          [](Tables* self, Pool& pool, const std::vector<std::tuple<std::string, Paths, Paths>>& listed) {
            std::vector<JsonTables::Wanted> wanted;
            for (const auto& [path, integers, texts] : listed) wanted.push_back({path, integers, texts});
            new (self) Tables(pool, wanted);
          },
          nb::keep_alive<1, 2>())
      .def("feed",
           [](Tables& self, nb::bytes chunk) {
             const std::string_view bytes(chunk.c_str(), chunk.size());
             alone(self.pool, [&] { self.worker.feed(bytes); });
           })
      .def("finish", [](Tables& self) {
        alone(self.pool, [&] { self.worker.finish(); });
        nb::list tables;
        for (auto& table : self.worker.tables) {
          nb::list columns;
          for (auto& column : table.columns) columns.append(to_numpy(std::move(column)));
          tables.append(columns);
        }
        return nb::make_tuple(tables, self.worker.damaged_at, self.worker.is_truncated);
      });
}

void bind_packets(nb::module_& module) {
  module.def("encode_wall_clock", [] { return to_bytes(encode_wall_clock()); });
  module.def(
      "encode_track",
      [](uint64_t uuid, uint64_t parent, std::string name, std::string description, int32_t order, bool has_children,
         std::optional<std::string> unit) {
        return to_bytes(encode_track({uuid, parent, name, description, order, has_children, unit}));
      },
      nb::arg("uuid"), nb::arg("parent"), nb::arg("name"), nb::arg("description"), nb::arg("order"),
      nb::arg("has_children"), nb::arg("unit").none());

  using Encoder = Bound<PacketEncoder>;
  nb::class_<Encoder>(module, "PacketEncoder")
      .def(
          "__init__",
          [](Encoder* self, Pool& pool, nb::dict columns, Input<uint32_t> order, uint32_t sequence,
             uint32_t default_track) {
            const PartView part = view(columns, order.size());
            alone(pool, [&] { new (self) Encoder(pool, part, span(order), sequence, default_track); });
          },
          nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>(), nb::keep_alive<1, 4>())
      .def("next", &next_chunk<PacketEncoder>)
      .def("events_done", [](Encoder& self) { return self.worker.events_done(); });

  using Decoder = Bound<PacketDecoder>;
  nb::class_<Decoder>(module, "PacketDecoder")
      .def(nb::init<Pool&, const std::unordered_map<uint64_t, uint32_t>&>(), nb::keep_alive<1, 2>())
      .def("feed",
           [](Decoder& self, nb::bytes packets) {
             const std::string_view bytes(packets.c_str(), packets.size());
             alone(self.pool, [&] { self.worker.feed(bytes); });
           })
      .def("finish", [](Decoder& self) {
        const nb::object unclosed = to_numpy(self.worker.finish());
        return nb::make_tuple(to_numpy(std::move(self.worker.part)), unclosed);
      });
}

nb::tuple split_ranges(Pool& pool, const std::vector<std::string_view>& texts) {
  Column<int64_t> names, sequences, numbers, sizes;
  alone(pool, [&] {
    for (const std::string_view text : texts) {
      const TorchRange range(text);
      names.push_back(pool.texts.intern(range.name));
      sequences.push_back(range.sequence);
      numbers.push_back(range.number);
      sizes.push_back(pool.texts.intern(range.sizes));
    }
  });
  auto take = [](auto&... columns) { return nb::make_tuple(to_numpy(std::move(columns))...); };
  return take(names, sequences, numbers, sizes);
}

nb::dict xspace_result(Pool& pool, nb::bytes content) {
  const std::string_view bytes(content.c_str(), content.size());
  XSpace space = alone(pool, [&] { return decode_xspace(pool, bytes); });
  auto take = [](auto&... columns) { return nb::make_tuple(to_numpy(std::move(columns))...); };
  nb::list planes, lines;
  for (const auto& plane : space.planes) planes.append(nb::make_tuple(plane.name, plane.stats));
  for (const auto& line : space.lines) lines.append(nb::make_tuple(line.plane, line.id, line.name));
  nb::dict result;
  result["events"] = take(space.start, space.end, space.name, space.line, space.args);
  result["instructions"] = take(space.program, space.instruction, space.scope);
  result["planes"] = planes;
  result["lines"] = lines;
  result["hosts"] = nb::cast(space.hosts);
  result["warnings"] = nb::cast(space.warnings);
  result["untimed"] = space.untimed;
  result["unnamed"] = space.unnamed;
  result["damaged"] = space.damaged;
  result["is_truncated"] = space.is_truncated;
  return result;
}

nb::tuple snapshot_result(nb::bytes content) {
  snapshot::Contents contents(std::string_view(content.c_str(), content.size()));
  nb::dict devices;
  for (auto& [number, device] : contents.devices) {
    snapshot::Changes changes = snapshot::Replay(std::move(device)).run();
    nb::dict columns;
#define KPROF_TAKE(name) columns[#name] = to_numpy(std::move(changes.name))
    KPROF_TAKE(time_us), KPROF_TAKE(address), KPROF_TAKE(bytes), KPROF_TAKE(total), KPROF_TAKE(reserved);
    KPROF_TAKE(fragmented), KPROF_TAKE(stack), KPROF_TAKE(failure_row), KPROF_TAKE(largest_free);
#undef KPROF_TAKE
    columns["lasting"] = changes.lasting;
    devices[nb::int_(number)] = columns;
  }
  return nb::make_tuple(devices, contents.frames, to_numpy(std::move(contents.stack_frames)),
                        to_numpy(std::move(contents.stack_ends)));
}

}  // namespace

void bind_formats(nb::module_& module) {
  bind_json(module);
  bind_json_tables(module);
  bind_packets(module);
  module.def("split_ranges", &split_ranges);
  module.def("decode_snapshot", &snapshot_result);
  module.def("decode_xspace", &xspace_result);
}

}  // namespace kprof
