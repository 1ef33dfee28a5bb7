#include "perfetto/packet_decoder.h"

#include <cmath>

#include "core/unicode.h"
#include "json/json_cursor.h"

namespace kprof {
namespace {

std::string_view nested(std::string_view message, uint32_t id) {
  for (WireReader in(message); in.next();) {
    if (in.id == id) return in.bytes;
  }
  return {};
}

// JSON values are pasted into Chrome JSON output as they are.
bool is_json(std::string text) {
  const size_t size = text.size();
  text.append(kPadding, '\0');
  JsonCursor cursor;
  cursor.at = text.data();
  cursor.end = text.data() + size;
  cursor.last = true;
  try {
    std::string ignored;
    cursor.compact(ignored);
  } catch (const Unreadable&) {
    return false;
  } catch (const Incomplete&) {
    return false;
  }
  return cursor.at == cursor.end && !(cursor.flags & ~kLoneSurrogate);
}

double finite_double(uint64_t bits) {
  if (!std::isfinite(bit_cast<double>(bits))) throw std::invalid_argument("a number is not finite");
  return bit_cast<double>(bits);
}

}  // namespace

PacketDecoder::PacketDecoder(Pool& pool, const std::unordered_map<uint64_t, uint32_t>& tracks) : pool_(pool) {
  for (const auto& [uuid, track] : tracks) {
    lane_index_.at(uuid) = static_cast<uint32_t>(lanes_.size());
    lanes_.push_back({track, {}});
  }
}

void PacketDecoder::feed(std::string_view packets) {
  for (WireReader in(packets); in.next();) {
    if (in.id == field::kPacket) read_packet(in.bytes);
  }
}

void PacketDecoder::read_packet(std::string_view packet) {
  std::string_view event;
  for (WireReader in(packet); in.next();) {
    if (in.id == field::packet::kTimestamp) {
      if (in.number > static_cast<uint64_t>(INT64_MAX - now_)) throw std::invalid_argument("a time is out of range");
      now_ += static_cast<int64_t>(in.number);
    } else if (in.id == field::packet::kTrackEvent) {
      event = in.bytes;
    } else if (in.id == field::packet::kInternedData) {
      read_definitions(in.bytes);
    } else if (in.id == field::packet::kDefaults) {
      for (WireReader defaults(nested(in.bytes, field::defaults::kTrackEvent)); defaults.next();) {
        if (defaults.id == field::defaults::kTrack) default_track_ = defaults.number;
      }
    }
  }
  if (!event.empty()) read_event(event);
}

void PacketDecoder::read_definitions(std::string_view definitions) {
  std::string valid;
  for (WireReader table(definitions); table.next();) {
    uint64_t id = 0;
    std::string_view bytes;
    for (WireReader in(table.bytes); in.next();) {
      if (in.id == field::interned::kId) id = in.number;
      const bool is_original =
          in.id == field::interned::kOriginalText || in.id == field::interned::kOriginalTextInVersion1;
      if (in.id == field::interned::kText || is_original) bytes = in.bytes;
    }
    valid.clear();
    if (!append_valid_utf8(valid, bytes)) throw std::invalid_argument("a text is not UTF-8");
    if (table.id == field::interned::kStrings && id % 2 == 0 && !is_json(valid))
      throw std::invalid_argument("a list is not JSON");
    texts_.at(id << 8 | std::min(table.id, 0xffu)) = pool_.texts.intern(valid);
  }
}

uint32_t PacketDecoder::text(uint32_t table, uint64_t id) const {
  const uint32_t found = texts_.find(id << 8 | table);
  if (found == kNone) throw std::invalid_argument("an event uses a text that was never defined");
  return found;
}

Argument PacketDecoder::read_annotation(std::string_view annotation) {
  Argument argument{0, Type::kAbsent, 0};
  for (WireReader in(annotation); in.next();) {
    const auto value = static_cast<int64_t>(in.number);
    switch (in.id) {
      case field::annotation::kName: argument.key = text(field::interned::kAnnotationNames, in.number); break;
      case field::annotation::kBool: argument = {argument.key, Type::kBool, value != 0}; break;
      case field::annotation::kUint: argument = {argument.key, Type::kUint, value}; break;
      case field::annotation::kInt: argument = {argument.key, Type::kInt, value}; break;
      case field::annotation::kDouble:
        argument = {argument.key, Type::kFloat, bit_cast<int64_t>(finite_double(in.number))};
        break;
      case field::annotation::kString:
        argument = {argument.key, in.number % 2 ? Type::kText : Type::kJson,
                    text(field::interned::kStrings, in.number)};
    }
  }
  if (argument.type == Type::kAbsent) throw std::invalid_argument("an argument has no value");
  return argument;
}

void PacketDecoder::add_flow(uint64_t id, uint32_t row, bool outgoing) {
  if (!(id >> kFlowIdBits)) {
    part.link_row.push_back(static_cast<int32_t>(row));
    part.link_id.push_back(static_cast<int64_t>(id));
    part.link_outgoing.push_back(outgoing);
  } else if (outgoing) {
    arrows_.at(id) = static_cast<uint32_t>(part.arrow_source.size());
    part.arrow_source.push_back(static_cast<int32_t>(row));
    part.arrow_target.push_back(-1);
  } else if (const uint32_t arrow = arrows_.find(id); arrow != kNone) {
    part.arrow_target[arrow] = static_cast<int32_t>(row);
  }
}

void PacketDecoder::read_event(std::string_view event) {
  uint64_t type = 0, uuid = default_track_;
  uint32_t name = 0, category = 0;
  double value = 0;
  arguments_.clear();
  flows_.clear();
  for (WireReader in(event); in.next();) {
    switch (in.id) {
      case field::event::kType: type = in.number; break;
      case field::event::kTrack: uuid = in.number; break;
      case field::event::kName: name = text(field::interned::kNames, in.number); break;
      case field::event::kCategory: category = text(field::interned::kCategories, in.number); break;
      case field::event::kAnnotation: arguments_.push_back(read_annotation(in.bytes)); break;
      case field::event::kCounter: value = static_cast<double>(static_cast<int64_t>(in.number)); break;
      case field::event::kDoubleCounter: value = finite_double(in.number); break;
      case field::event::kFlow: flows_.emplace_back(in.number, true); break;
      case field::event::kTerminatingFlow: flows_.emplace_back(in.number, false);
    }
  }
  const uint32_t index = lane_index_.find(uuid);
  if (index == kNone) throw std::invalid_argument("an event is on a track that its part does not list");
  Lane& lane = lanes_[index];
  if (type == field::event::kSample) return add_sample(part, now_, lane.track, value);

  auto row = static_cast<uint32_t>(part.start.size());
  if (type == field::event::kBegin || type == field::event::kInstant) {
    add_event(part, now_, now_, name, category, lane.track, pool_.pack(arguments_), type == field::event::kInstant);
    if (type == field::event::kBegin) lane.open.push_back(row);
  } else if (type == field::event::kEnd && !lane.open.empty()) {
    row = lane.open.back();
    lane.open.pop_back();
    part.end[row] = now_;
  } else {
    throw std::invalid_argument("an event has an unknown type, or ends nothing");
  }
  for (const auto& [id, outgoing] : flows_) add_flow(id, row, outgoing);
}

Column<int32_t> PacketDecoder::finish() {
  Column<int32_t> unclosed;
  for (Lane& lane : lanes_) {
    for (const uint32_t row : std::exchange(lane.open, {})) {
      part.end[row] = now_;
      unclosed.push_back(static_cast<int32_t>(row));
    }
  }
  return unclosed;
}

}  // namespace kprof
