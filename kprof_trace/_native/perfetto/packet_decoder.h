// Decodes the packet sequence of one part back into columns.
#pragma once

#include <unordered_map>

#include "core/part.h"
#include "perfetto/wire.h"

namespace kprof {

class PacketDecoder {
 public:
  // `tracks` gives the track of each lane's uuid.
  PacketDecoder(Pool& pool, const std::unordered_map<uint64_t, uint32_t>& tracks);

  // Takes whole packets. Throws std::invalid_argument on damage, keeping all that came before it.
  void feed(std::string_view packets);
  // Ends slices that are still open at the last time seen, and returns their rows.
  Column<int32_t> finish();

  PartData part;

 private:
  struct Lane {
    uint32_t track;
    std::vector<uint32_t> open;
  };

  void read_packet(std::string_view packet);
  void read_definitions(std::string_view definitions);
  void read_event(std::string_view event);
  Argument read_annotation(std::string_view annotation);
  uint32_t text(uint32_t table, uint64_t id) const;
  void add_flow(uint64_t id, uint32_t row, bool outgoing);

  Pool& pool_;
  IdMap lane_index_, texts_, arrows_;
  std::vector<Lane> lanes_;
  uint64_t default_track_ = 0;
  int64_t now_ = 0;
  Arguments arguments_;
  std::vector<std::pair<uint64_t, bool>> flows_;
};

}  // namespace kprof
