// Reads a journal: merges its chunks in time order, and joins each beginning to its end.
//
// A buffer file may be damaged anywhere, so nothing in a chunk is trusted. A bad record costs only its own call.
#pragma once

#include <queue>
#include <unordered_map>

#include "core/unicode.h"
#include "journal/stores.h"

namespace kprof::journal {

// One row for each call, complete slice or instant. `capture/journal/calls.py` describes the columns.
struct Calls {
  Column<int64_t> start, end, number;
  Column<uint64_t> id;
  Column<uint32_t> name, args, thread;
  Column<uint16_t> stream, torch_thread;
  Column<uint8_t> phase, tag;
  Column<bool> is_open;
  int64_t torn = 0;  // how many records could not be read
};

class Reader {
 public:
  static constexpr int64_t kTimeLimit = int64_t{1} << 61;

  // A record from before `began_at` is damaged. Those after `until` are left out.
  Reader(Pool& pool, int version, int64_t began_at, int64_t until)
      : pool_(pool), version_(version), began_at_(began_at), until_(until) {}

  // The first rows are for the calls that were open at the last reading. Only their `end` and `is_open` are filled in.
  // Each chunk is freed as soon as it has been read.
  Calls read(Mappings chunks, Span<uint64_t> still_open) {
    for (const uint64_t id : still_open) add({0, id, -1, 0, Phase::kBegin, Tag::kNone}, Chunk{}, {});
    std::vector<Cursor> cursors(chunks.size());
    std::priority_queue<Turn, std::vector<Turn>, std::greater<>> turns;
    for (size_t index = 0; index < chunks.size(); ++index) {
      const Chunk& chunk = *(cursors[index].memory = std::move(chunks[index]))->chunk();
      turns.emplace(INT64_MIN, chunk.serial, index);
    }
    while (!turns.empty()) {
      Turn turn = turns.top();
      turns.pop();
      Cursor& cursor = cursors[std::get<2>(turn)];
      if (advance(cursor, turn, turns.empty() ? nullptr : &turns.top())) {
        turns.push(turn);
      } else {
        cursor = {};
      }
    }
    return std::move(calls_);
  }

 private:
  using Turn = std::tuple<int64_t, uint64_t, size_t>;  // the time of a chunk's next record, its serial and its index

  struct Described {
    uint32_t name = 0, args = 0;
  };

  struct Cursor {
    std::shared_ptr<Mapping> memory;
    uint32_t next = 0;
    IdMap known;  // from a description's position to its index in `described`
    std::vector<std::optional<Described>> described;
  };

  // Reads records until another chunk has an earlier one. Returns whether any are left.
  bool advance(Cursor& cursor, Turn& turn, const Turn* other) {
    constexpr uint32_t kMostRecords = (Chunk::kBytes - sizeof(Chunk)) / sizeof(Record);
    Chunk& chunk = *cursor.memory->chunk();
    const uint64_t serial = chunk.serial;
    for (const uint32_t count = std::min(chunk.published.load(), kMostRecords); cursor.next < count; ++cursor.next) {
      const Record& record = chunk.records()[cursor.next];
      if (!is_sound(record, serial)) {
        ++calls_.torn;
        continue;
      }
      std::get<0>(turn) = record.time;
      if (other && *other < turn) return true;
      if (record.time <= until_) take(record, cursor);
    }
    return false;
  }

  bool is_sound(const Record& record, uint64_t serial) const {
    const int64_t start = record.phase == Phase::kComplete ? static_cast<int64_t>(record.call) : record.time;
    return record.check == record.checksum(serial) && record.phase <= Phase::kInstant && began_at_ <= start &&
           start <= record.time && record.time < kTimeLimit;
  }

  void take(const Record& record, Cursor& cursor) {
    const Chunk& chunk = *cursor.memory->chunk();
    if (record.phase == Phase::kEnd) {
      if (const auto begun = open_.extract(record.call)) {
        calls_.end[begun.mapped()] = record.time, calls_.is_open[begun.mapped()] = false;
      }
    } else if (record.tag == Tag::kFragment) {
      std::string& joined = fragments_of(chunk);
      if (!record.number) joined.clear();
      if (record.number == static_cast<int64_t>(joined.size())) joined += bytes_at(chunk, record).value_or("");
    } else if (const auto described = description_of(record, cursor)) {
      add(record, chunk, *described);
    } else {
      ++calls_.torn;
    }
  }

  void add(const Record& record, const Chunk& chunk, Described described) {
    if (record.phase == Phase::kBegin) {
      const auto [entry, is_new] = open_.try_emplace(record.call, calls_.start.size());
      // The earlier call with this id did end, but that record is lost. Its phase tells the caller to drop it.
      if (!is_new) calls_.phase[std::exchange(entry->second, calls_.start.size())] = uint8_t(Phase::kEnd);
    }
    calls_.start.push_back(record.phase == Phase::kComplete ? static_cast<int64_t>(record.call) : record.time);
    calls_.end.push_back(record.time), calls_.is_open.push_back(record.phase == Phase::kBegin);
    calls_.id.push_back(record.call), calls_.number.push_back(record.number), calls_.stream.push_back(record.stream);
    calls_.phase.push_back(uint8_t(record.phase)), calls_.tag.push_back(uint8_t(record.tag));
    calls_.name.push_back(described.name), calls_.args.push_back(described.args);
    const uint32_t caller = record.tag == Tag::kRuntimeCall && record.number > 0 ? record.number >> 32 : 0;
    calls_.thread.push_back(record.has_thread() ? static_cast<uint32_t>(record.number)
                            : caller            ? caller
                                                : chunk.thread);
    calls_.torch_thread.push_back(static_cast<uint16_t>(chunk.torch_thread));
  }

  std::optional<Described> description_of(const Record& record, Cursor& cursor) {
    const Chunk& chunk = *cursor.memory->chunk();
    if (!record.description) return Described{};
    if (record.description == Record::kInFragments) return parse(std::exchange(fragments_of(chunk), {}));
    uint32_t& index = cursor.known.at(record.description);
    if (index == kNone) {
      index = static_cast<uint32_t>(cursor.described.size());
      const auto bytes = bytes_at(chunk, record);
      cursor.described.push_back(bytes ? parse(*bytes) : std::nullopt);
    }
    return cursor.described[index];
  }

  std::optional<std::string_view> bytes_at(const Chunk& chunk, const Record& record) const {
    const std::string_view whole(reinterpret_cast<const char*>(&chunk), Chunk::kBytes);
    const std::string_view rest = whole.substr(record.description * Chunk::kUnit);
    return version_ == 1 ? rest.substr(0, rest.find('\0')) : DescriptionReader{rest}.text();
  }

  // Version 1 has JSON in place of a description. That becomes the name, and capture/journal/version1.py takes it
  // apart.
  std::optional<Described> parse(std::string_view bytes) {
    if (version_ == 1) return Described{intern(bytes), 0};
    DescriptionReader reader{bytes.substr(0, bytes.size() - std::min(bytes.size(), sizeof(uint32_t)))};
    if (DescriptionReader{bytes.substr(reader.rest.size())}.number<uint32_t>() != checksum(reader.rest)) return {};
    const auto name = reader.text();
    if (!name) return {};
    arguments_.clear();
    while (const auto type = reader.number<Type>()) {
      const auto key = reader.text();
      std::optional<int64_t> value;
      if (!is_text(*type)) {
        value = reader.number<int64_t>();
      } else if (const auto text = reader.text()) {
        value = intern(*text);
      }
      if (!key || !value || *type == Type::kAbsent || *type > Type::kJson) return {};
      set_argument(arguments_, {intern(*key), *type, *value});
    }
    return Described{intern(*name), pool_.pack(arguments_)};
  }

  // The core writes under the GIL, so its threads' fragments never mix.
  std::string& fragments_of(const Chunk& chunk) { return fragments_[chunk.torch_thread ? chunk.thread : 0]; }

  uint32_t intern(std::string_view text) {
    if (const uint32_t known = pool_.texts.find(text); known != kNone) return known;
    valid_.clear();
    append_valid_utf8(valid_, text);
    return pool_.texts.intern(valid_);
  }

  Pool& pool_;
  const int version_;
  const int64_t began_at_, until_;
  Calls calls_;
  std::unordered_map<uint64_t, size_t> open_;            // from a call's id to its row
  std::unordered_map<uint32_t, std::string> fragments_;  // by thread
  Arguments arguments_;
  std::string valid_;
};

}  // namespace kprof::journal
