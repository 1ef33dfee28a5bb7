// Encodes a part as one Perfetto packet sequence, in time order.
//
// Interned ids and flow ids are numbered by first use, so equal events give equal bytes however
// the part was built. At one timestamp, ends come first (innermost first), then begins (longest
// first), and a zero-length slice's begin and end stay together.
#pragma once

#include <optional>
#include <queue>
#include <string>

#include "core/part.h"
#include "perfetto/wire.h"

namespace kprof {

struct TrackDescription {
  uint64_t uuid, parent;
  std::string name, description;
  int32_t order;
  bool has_children;
  std::optional<std::string> unit;  // present for a counter
};

std::string encode_track(const TrackDescription& track);
// Declares that trace time is Unix time.
std::string encode_wall_clock();

class PacketEncoder {
 public:
  // The part's track columns hold uuids. `order` is its time order; its samples are sorted.
  PacketEncoder(const Pool& pool, PartView part, Span<uint32_t> order, uint32_t sequence, uint32_t default_track);

  // Returns the next whole packets, a little over `size` bytes of them. Empty at the end.
  std::string_view next(size_t size);
  size_t events_done() const { return next_event_; }

 private:
  struct Table {
    uint32_t field;
    std::vector<uint32_t> ids;  // by text; 0 until first use
    uint32_t count = 0;
  };
  struct Open {
    int64_t end;
    uint32_t position;  // in `order_`
    bool operator<(const Open& other) const { return end != other.end ? end > other.end : position < other.position; }
  };
  struct Packet {
    WireWriter out;
    char *packet, *event;
  };

  void begin_sequence();
  void begin_slice(uint32_t position);
  void end_slice(uint32_t row);
  void sample(size_t index);
  void annotate(WireWriter& out, const Argument& argument);
  void add_flows(Packet& packet, uint32_t row, bool ending);
  Packet open_packet(int64_t time, uint32_t type, uint32_t track, size_t fields);
  void close_packet(Packet& packet);
  uint32_t intern(Table& table, uint32_t text);
  void define(Table& table, uint32_t text);

  const Pool& pool_;
  const PartView part_;
  const Span<uint32_t> order_;
  const uint32_t sequence_, default_track_;

  Column<char> out_, definitions_;
  Arguments arguments_;
  // Text values take odd ids and JSON values even ones, which is how a reader tells them apart.
  Table categories_, names_, keys_, texts_, json_;
  int64_t now_ = 0;
  bool begun_ = false;
  size_t next_event_ = 0, next_sample_ = 0;
  std::priority_queue<Open> open_;

  // Each row has a list of flow ends. End 2i is arrow i's source and 2i + 1 its target; links follow.
  Column<uint32_t> first_flow_end_, next_flow_end_, arrow_number_;
  uint32_t arrow_count_ = 0;
  std::vector<uint64_t> arriving_;
};

}  // namespace kprof
