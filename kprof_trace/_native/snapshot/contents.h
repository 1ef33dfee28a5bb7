// Takes what we use from a snapshot of torch's caching allocator. torch.cuda.memory._snapshot describes its keys.
#pragma once

#include <map>
#include <unordered_map>
#include <vector>

#include "core/unicode.h"
#include "snapshot/plain_pickle.h"

namespace kprof::snapshot {

enum class Action : uint8_t { kAllocate, kFree, kFreed, kReserve, kRelease, kMap, kUnmap, kFail };

struct Entry {
  int64_t address, size, time_us;  // a failure's address is the device's free memory
  uint32_t stack;
  Action action;
};

struct Block {
  int64_t size, requested;
  uint32_t stack;
  bool is_allocated;  // or else it has been freed, but a stream may still use it
};

struct Device {
  Column<Entry> entries;
  // As they were at the end, by address.
  std::map<int64_t, int64_t> segments;
  std::map<int64_t, Block> blocks;
  bool is_expandable = false;
};

class Contents {
 public:
  std::map<int64_t, Device> devices;
  std::vector<std::string> frames;            // each as "path(line): function"
  Column<uint32_t> stack_frames, stack_ends;  // the innermost frame comes first. Stack 0 is empty

  explicit Contents(std::string_view bytes) {
    PlainPickle pickle(bytes);
    const Ref segments = pickle.get(pickle.root, "segments");
    if (!PlainPickle::is_container(segments)) throw std::invalid_argument("is a pickle, but no memory snapshot");
    pickle.charge(2 * sizeof(uint32_t) * pickle.container_count());
    frame_of_ = Column<uint32_t>(pickle.container_count(), kUnknown);
    stack_of_ = Column<uint32_t>(pickle.container_count(), kUnknown);
    stack_ends.push_back(0);
    pickle.each(segments, [&](Ref segment) { return add_segment(pickle, segment), true; });
    int64_t device = 0;
    pickle.each(pickle.get(pickle.root, "device_traces"), [&](Ref trace) {
      pickle.each(trace, [&](Ref entry) { return add_entry(pickle, device, entry), true; });
      return ++device < kMostDevices;
    });
    frame_of_ = {}, frame_numbers_ = {}, stack_numbers_ = {}, stack_of_ = {};
  }

 private:
  using Ref = PlainPickle::Ref;
  static constexpr uint32_t kUnknown = UINT32_MAX;
  static constexpr int64_t kMostDevices = 256, kLargestSize = int64_t{1} << 60, kLargestBlock = int64_t{1} << 42;
  static constexpr size_t kLongestText = 400, kMapEntryBytes = 80;

  static int64_t required(int64_t value, int64_t limit, const char* what) {
    if (value < 0 || value >= limit) throw std::invalid_argument(std::string("is damaged: it has a bad ") + what);
    return value;
  }

  void add_segment(PlainPickle& pickle, Ref segment) {
    const auto figure = [&](Ref of, const char* key) { return pickle.count(pickle.get(of, key)); };
    Device& device = devices[required(figure(segment, "device"), kMostDevices, "device")];
    int64_t address = required(figure(segment, "address"), kLargestSize, "segment");
    pickle.charge(kMapEntryBytes);
    device.segments[address] = required(figure(segment, "total_size"), kLargestBlock, "segment");
    device.is_expandable |= pickle.is_true(pickle.get(segment, "is_expandable"));
    pickle.each(pickle.get(segment, "blocks"), [&](Ref block) {
      pickle.charge(kMapEntryBytes);
      const int64_t size = required(figure(block, "size"), kLargestBlock, "block");
      const int64_t requested = figure(block, "requested_size");
      if (const std::string_view state = pickle.text(pickle.get(block, "state")); state != "inactive") {
        const int64_t used = requested <= 0 ? size : std::min(requested, size);
        device.blocks[address] = {size, used, stack_of(pickle, block), state == "active_allocated"};
      }
      address = required(address + size, kLargestSize, "block");
      return true;
    });
  }

  void add_entry(PlainPickle& pickle, int64_t device, Ref entry) {
    static constexpr std::pair<std::string_view, Action> kActions[] = {
        {"alloc", Action::kAllocate},       {"free_requested", Action::kFree},
        {"free_completed", Action::kFreed}, {"segment_alloc", Action::kReserve},
        {"segment_free", Action::kRelease}, {"segment_map", Action::kMap},
        {"segment_unmap", Action::kUnmap},  {"oom", Action::kFail},
    };
    pickle.charge(sizeof(Entry));
    const std::string_view name = pickle.text(pickle.get(entry, "action"));
    if (name.empty()) required(-1, 0, "entry");
    for (const auto& [known, action] : kActions) {
      if (name != known) continue;
      const auto figure = [&](const char* key) { return pickle.count(pickle.get(entry, key)); };
      const bool fails = action == Action::kFail, has_stack = fails || action <= Action::kFree;
      const int64_t address = fails ? figure("device_free") : required(figure("addr"), kLargestSize, "address");
      const int64_t size = fails ? figure("size") : required(figure("size"), kLargestBlock, "size");
      devices[device].entries.push_back(
          {address, size, figure("time_us"), has_stack ? stack_of(pickle, entry) : 0, action});
    }
  }

  // A list of frames that several owners share is read once.
  uint32_t stack_of(PlainPickle& pickle, Ref owner) {
    const Ref list = pickle.get(owner, "frames");
    if (!PlainPickle::is_container(list)) return 0;
    uint32_t& known = stack_of_[list - PlainPickle::kContainer];
    if (known != kUnknown) return known;
    const size_t begin = stack_frames.size();
    uint64_t hash = 0;
    pickle.each(list, [&](Ref frame) {
      if (!PlainPickle::is_container(frame)) return true;
      stack_frames.push_back(frame_of(pickle, frame));
      hash = (hash + stack_frames[stack_frames.size() - 1] + 1) * 0x9E3779B97F4A7C15, hash ^= hash >> 29;
      return true;
    });
    if (stack_frames.size() == begin) return known = 0;
    const auto [place, is_new] = stack_numbers_.try_emplace(hash, stack_ends.size());
    if (is_new) {
      pickle.charge(kMapEntryBytes + (stack_frames.size() - begin) * sizeof(uint32_t));
      stack_ends.push_back(stack_frames.size());
    } else {
      stack_frames.set_size(begin);
    }
    return known = place->second;
  }

  uint32_t frame_of(PlainPickle& pickle, Ref frame) {
    uint32_t& known = frame_of_[frame - PlainPickle::kContainer];
    if (known != kUnknown) return known;
    const auto part = [&](const char* key) { return pickle.text(pickle.get(frame, key)).substr(0, kLongestText); };
    std::string text;
    append_valid_utf8(text, part("filename"));
    text += '(' + std::to_string(std::max<int64_t>(pickle.count(pickle.get(frame, "line")), 0)) + "): ";
    append_valid_utf8(text, part("name"));
    const auto [place, is_new] = frame_numbers_.try_emplace(text, frames.size());
    if (is_new) pickle.charge(kMapEntryBytes + text.size()), frames.push_back(std::move(text));
    return known = place->second;
  }

  Column<uint32_t> frame_of_, stack_of_;  // by container
  std::unordered_map<std::string, uint32_t> frame_numbers_;
  std::unordered_map<uint64_t, uint32_t> stack_numbers_;
};

}  // namespace kprof::snapshot
