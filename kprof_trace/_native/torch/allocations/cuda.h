// Sees the allocations of torch's caching allocator for CUDA, through its tracker. That runs under the device's lock,
// which is recursive.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>

#include "torch/allocations/log.h"

namespace kprof::allocations::cuda {

namespace caching = c10::cuda::CUDACachingAllocator;

constexpr int64_t kSmallestBlock = 512;

struct Totals {
  int64_t allocated, reserved, split, ever_allocated;

  static Totals of(c10::DeviceIndex device) {
    const auto stats = caching::getDeviceStats(device);  // the first of each array is over all pools
    const auto& used = stats.allocated_bytes[0];
    return {used.current, stats.reserved_bytes[0].current, stats.inactive_split_bytes[0].current, used.allocated};
  }
};

// The tracker is told the size that was asked for, before the allocator has counted the block. That may be up to a
// megabyte larger, so an allocation's totals are written at once as a guess, and again if they turn out to be more.
class Device {
 public:
  void on_change(c10::DeviceIndex index, uintptr_t address, int64_t bytes) {
    const Totals now = Totals::of(index);
    const std::lock_guard lock(mutex_);
    correct(index, now);
    guess_ = bytes > 0 ? (bytes + kSmallestBlock - 1) / kSmallestBlock * kSmallestBlock : 0;
    before_ = now;
    const int64_t time = log_.next_time();
    write_totals(time, index + 1, now.allocated + guess_, now.reserved, now.split);
    write_change(time, index + 1, address, bytes);
  }

  void settle(c10::DeviceIndex index) {
    if (!guess_) return;
    const Totals now = Totals::of(index);
    const std::lock_guard lock(mutex_);
    correct(index, now);
  }

  void forget() { guess_ = 0; }

 private:
  void correct(c10::DeviceIndex index, const Totals& now) {
    const int64_t block = now.ever_allocated - before_.ever_allocated, guess = guess_.exchange(0);
    if (!guess || block <= guess) return;
    write_totals(log_.last_time(), index + 1, before_.allocated + block, before_.reserved, before_.split);
  }

  std::mutex mutex_;
  DeviceLog log_;
  Totals before_{};
  std::atomic<int64_t> guess_ = 0;
};

inline Device devices[128];

inline void on_failure(c10::DeviceIndex index, int64_t bytes, int64_t device_free) {
  const Totals now = Totals::of(index);
  size_t largest = 1;  // with 0, torch would begin with the device's free memory
  caching::cacheInfo(index, &largest);
  write_failure(index + 1, bytes,
                {{"allocated", now.allocated},
                 {"reserved", now.reserved},
                 {"device_free", device_free},
                 {"largest_free", largest > 1 ? static_cast<int64_t>(largest) : 0}});
}

inline void track(const caching::TraceEntry& entry) noexcept try {
  if (!store) return;
  const auto bytes = static_cast<int64_t>(entry.size_);
  Device& device = devices[entry.device_];
  if (entry.action_ == caching::TraceEntry::ALLOC) device.on_change(entry.device_, entry.addr_, bytes);
  if (entry.action_ == caching::TraceEntry::FREE_REQUESTED) device.on_change(entry.device_, entry.addr_, -bytes);
  if (entry.action_ == caching::TraceEntry::OOM) on_failure(entry.device_, bytes, static_cast<int64_t>(entry.addr_));
} catch (...) {
  if (journal::Store* const into = store) into->count_loss();
}

// Call this once CUDA has started. Torch cannot take a tracker back. Returns false for an allocator that has none.
inline bool attach() {
  static const bool is_attached = caching::name() == "native" && (caching::attachAllocatorTraceTracker(track), true);
  return is_attached;
}

inline void settle() {
  for (size_t index = 0; index < std::size(devices); ++index) devices[index].settle(index);
}

}  // namespace kprof::allocations::cuda
