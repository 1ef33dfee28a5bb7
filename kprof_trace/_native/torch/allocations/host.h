// Sees the CPU's allocations on every thread, by standing in front of torch's allocator. Torch's own hook for profilers
// is for one thread, and misses the release of whatever was allocated before it began.
#pragma once

#include <c10/core/CPUAllocator.h>
#include <c10/core/StorageImpl.h>

#include <mutex>
#include <unordered_map>

#include "torch/allocations/log.h"

namespace kprof::allocations {

// Storages remember their allocator and their deleter, so there is one of these, and it is never destroyed.
class Host final : public c10::Allocator {
 public:
  static Host& get() {
    static Host& host = *new Host;
    return host;
  }

  // Returns false if the job has an allocator of its own that cannot be stood in front of.
  bool start() {
    c10::Allocator* const present = c10::GetCPUAllocator();
    if (!inner_) inner_ = present, free_ = present->raw_deleter();
    if (!free_ || (present != inner_ && present != this)) return false;
    c10::SetCPUAllocator(this);
    return c10::GetCPUAllocator() == this;
  }

  void stop() {
    if (c10::GetCPUAllocator() == this) c10::SetCPUAllocator(inner_);
    const std::lock_guard lock(state_->mutex);
    state_->sizes = {}, state_->foreign = {}, state_->total = 0;
  }

  // Another thread may have held the lock.
  void forget_after_fork() { state_ = new State; }

  int64_t total() const { return state_->total; }

  // Counts a storage that we did not see allocated. Memory that is not torch's own, such as a mapped file or NumPy's,
  // counts only if `is_wanted`. With `is_earlier` it was there before the recording, and gets no record.
  void adopt(c10::StorageImpl& storage, bool is_wanted, bool is_earlier) {
    c10::DataPtr& data = storage._mutable_data_ptr_no_checks();
    const std::lock_guard lock(state_->mutex);
    if (state_->sizes.count(data.get())) return;
    const bool is_plain = data.get() == data.get_context();
    if (!is_plain || !(data.get_deleter() == release || data.compare_exchange_deleter(free_, release))) {
      if (!is_wanted) return;
      state_->foreign.emplace_back(data.get(), c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(&storage));
    }
    add(data.get(), static_cast<int64_t>(storage.nbytes()), !is_earlier);
  }

  // Nothing says when foreign memory is freed.
  void drop_expired() {
    const std::lock_guard lock(state_->mutex);
    std::erase_if(state_->foreign, [&](const auto& one) { return one.second.expired() && (remove(one.first), true); });
  }

  c10::DataPtr allocate(size_t bytes) override {
    try {
      c10::DataPtr data = inner_->allocate(bytes);
      if (store && data.get() && data.get() == data.get_context() && data.compare_exchange_deleter(free_, release)) {
        const std::lock_guard lock(state_->mutex);
        add(data.get(), static_cast<int64_t>(bytes), true);
      }
      return data;
    } catch (const c10::Error&) {
      if (store) write_failure(kHost, static_cast<int64_t>(bytes), {{"allocated", total()}});
      throw;
    }
  }

  c10::DeleterFnPtr raw_deleter() const override { return release; }

  void copy_data(void* target, const void* source, size_t bytes) const override {
    inner_->copy_data(target, source, bytes);
  }

 private:
  struct State {
    std::mutex mutex;
    std::unordered_map<void*, int64_t> sizes;
    std::vector<std::pair<void*, c10::weak_intrusive_ptr<c10::StorageImpl>>> foreign;
    std::atomic<int64_t> total = 0;
    DeviceLog log;
  };

  static void release(void* address) {
    Host& host = get();
    if (store) {
      const std::lock_guard lock(host.state_->mutex);
      host.remove(address);
    }
    host.free_(address);
  }

  // These need the lock.

  void add(void* address, int64_t bytes, bool is_written) {
    remove(address);
    try {
      state_->sizes.emplace(address, bytes);
    } catch (const std::bad_alloc&) {
      return;  // the job's own allocation has succeeded, and must not fail because of ours
    }
    state_->total += bytes;
    if (is_written) write(address, bytes);
  }

  void remove(void* address) {
    if (const auto known = state_->sizes.extract(address)) {
      state_->total -= known.mapped();
      write(address, -known.mapped());
    }
  }

  void write(void* address, int64_t bytes) {
    const int64_t time = state_->log.next_time();
    write_totals(time, kHost, state_->total, 0, 0);
    write_change(time, kHost, reinterpret_cast<uintptr_t>(address), bytes);
  }

  c10::Allocator* inner_ = nullptr;
  c10::DeleterFnPtr free_ = nullptr;
  State* state_ = new State;
};

}  // namespace kprof::allocations
