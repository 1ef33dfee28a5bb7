// Works out a device's totals after each entry of a snapshot, which has only the allocator's last state.
//
// It undoes the entries to find the first state, and then does them again. An entry has the size that was asked for.
// The allocator rounds that up to 512 bytes, and gives a large block the rest of its gap if that is a megabyte or less.
#pragma once

#include "snapshot/contents.h"

namespace kprof::snapshot {

// A row for each allocation, release and failure. Those of the blocks that are there all through come first, with no
// time, unless they have no stack either and so say no more than the total does. An unknown figure is -1.
struct Changes {
  Column<int64_t> time_us, address, bytes, total, reserved, fragmented;
  Column<uint32_t> stack;
  Column<int64_t> failure_row, largest_free;
  int64_t lasting = 0;  // how many come first
};

class Replay {
 public:
  explicit Replay(Device device) : device_(std::move(device)), blocks_(device_.blocks) {}

  Changes run() {
    for (const auto& [address, size] : device_.segments) reserve(address, size);
    std::map<int64_t, Block> lasting = blocks_;
    for (const Entry* entry = device_.entries.end(); entry != device_.entries.begin() && entry--;) {
      undo(*entry);
      if (entry->action <= Action::kFreed) lasting.erase(entry->address);
    }
    for (const auto& [address, block] : blocks_) use(address, block.size), total_ += block.size * block.is_allocated;
    for (const auto& [address, block] : lasting) {
      if (block.is_allocated && (block.stack || !device_.entries.size()))
        add({address, block.requested, -1, block.stack, Action::kAllocate}), ++changes_.lasting;
    }
    for (const Entry& entry : device_.entries) redo(entry);
    return std::move(changes_);
  }

 private:
  static constexpr int64_t kSmallest = 512, kSmall = 1 << 20, kMostBytes = int64_t{1} << 52;
  static constexpr size_t kMostSearches = 64;  // for the largest free block, since each goes through all the blocks

  struct Segment {
    int64_t size, used = 0;
  };

  static int64_t rounded(int64_t size) { return (size + kSmallest - 1) / kSmallest * kSmallest; }

  static void check(int64_t sum) {
    if (std::abs(sum) > kMostBytes) throw std::invalid_argument("is damaged: its sizes add up to petabytes");
  }

  void undo(const Entry& entry) {
    const Block block{rounded(entry.size), entry.size, 0, entry.action == Action::kFree};
    switch (entry.action) {
      case Action::kAllocate: blocks_.erase(entry.address); break;
      case Action::kFree:
      case Action::kFreed: blocks_[entry.address] = block; break;
      case Action::kReserve: release(entry.address); break;
      case Action::kRelease: reserve(entry.address, entry.size); break;
      case Action::kMap:
      case Action::kUnmap:
        device_.is_expandable = true;
        check(reserved_ += entry.action == Action::kMap ? -entry.size : entry.size);
        break;
      case Action::kFail: ++failures_left_; break;
    }
  }

  void redo(const Entry& entry) {
    const auto known = blocks_.find(entry.address);
    switch (entry.action) {
      case Action::kAllocate: {
        drop(known);
        const int64_t size = size_given(entry.address, rounded(entry.size));
        blocks_[entry.address] = {size, entry.size, 0, true};
        use(entry.address, size), total_ += size;
        return add(entry);
      }
      case Action::kFree:
        if (known != blocks_.end() && std::exchange(known->second.is_allocated, false)) total_ -= known->second.size;
        return add(entry);
      case Action::kFreed: return drop(known);
      case Action::kReserve: return reserve(entry.address, entry.size);
      case Action::kRelease: return release(entry.address);
      case Action::kMap: return check(reserved_ += entry.size);
      case Action::kUnmap: return check(reserved_ -= entry.size);
      case Action::kFail:
        changes_.failure_row.push_back(changes_.bytes.size());
        changes_.largest_free.push_back(--failures_left_ < kMostSearches ? largest_free() : -1);
        return add(entry);
    }
  }

  void add(const Entry& entry) {
    check(total_);
    changes_.time_us.push_back(entry.time_us), changes_.address.push_back(entry.address);
    changes_.bytes.push_back(entry.action == Action::kFree ? -entry.size : entry.size);
    changes_.total.push_back(total_), changes_.reserved.push_back(reserved_), changes_.stack.push_back(entry.stack);
    changes_.fragmented.push_back(device_.is_expandable ? -1 : fragmented_);
  }

  void drop(std::map<int64_t, Block>::iterator block) {
    if (block == blocks_.end()) return;
    use(block->first, -block->second.size), total_ -= block->second.size * block->second.is_allocated;
    blocks_.erase(block);
  }

  void reserve(int64_t address, int64_t size) {
    release(address);
    segments_[address] = {size};
    check(reserved_ += size);
  }

  void release(int64_t address) {
    if (const auto segment = segments_.extract(address)) {
      reserved_ -= segment.mapped().size, fragmented_ -= free_part(segment.mapped());
    }
  }

  static int64_t free_part(const Segment& segment) { return segment.used ? segment.size - segment.used : 0; }

  std::map<int64_t, Segment>::iterator segment_at(int64_t address) {
    auto found = segments_.upper_bound(address);
    return found != segments_.begin() && (--found, address < found->first + found->second.size) ? found
                                                                                                : segments_.end();
  }

  void use(int64_t address, int64_t size) {
    check(in_blocks_ += size);
    if (const auto found = segment_at(address); found != segments_.end()) {
      fragmented_ -= free_part(found->second);
      check(found->second.used += size);
      check(fragmented_ += free_part(found->second));
    }
  }

  int64_t size_given(int64_t address, int64_t size) {
    const auto segment = segment_at(address);
    if (size <= kSmall || device_.is_expandable || segment == segments_.end()) return size;
    const auto next = blocks_.upper_bound(address);
    const int64_t end = segment->first + segment->second.size;
    const int64_t gap = (next == blocks_.end() ? end : std::min(end, next->first)) - address;
    return gap > size && gap - size <= kSmall ? gap : size;
  }

  int64_t largest_free() const {
    if (device_.is_expandable) return -1;
    int64_t largest = 0;
    auto block = blocks_.begin();
    for (const auto& [start, segment] : segments_) {
      int64_t reached = start;
      for (; block != blocks_.end() && block->first < start + segment.size; ++block) {
        largest = std::max(largest, block->first - reached);
        reached = std::max(reached, block->first + block->second.size);
      }
      largest = std::max(largest, start + segment.size - reached);
    }
    return largest;
  }

  Device device_;
  std::map<int64_t, Block> blocks_;
  std::map<int64_t, Segment> segments_;
  int64_t total_ = 0, reserved_ = 0, fragmented_ = 0, in_blocks_ = 0;
  size_t failures_left_ = 0;
  Changes changes_;
};

}  // namespace kprof::snapshot
