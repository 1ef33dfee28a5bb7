// The two stores that a journal's chunks come from: a heap that grows, and a ring in a file.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "journal/writer.h"

namespace kprof::journal {

// Memory that goes back to the system with its last owner.
struct Mapping {
  void* const data;
  const size_t bytes;

  Mapping(void* data, size_t bytes) : data(data), bytes(bytes) {}
  Mapping(const Mapping&) = delete;
  ~Mapping() { munmap(data, bytes); }

  // With no descriptor the memory is private. Returns null on failure.
  static std::shared_ptr<Mapping> make(size_t bytes, int descriptor = -1) {
    const int flags = descriptor < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED;
    void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, descriptor, 0);
    return data == MAP_FAILED ? nullptr : std::make_shared<Mapping>(data, bytes);
  }

  Chunk* chunk(uint64_t index = 0) const {
    return reinterpret_cast<Chunk*>(static_cast<char*>(data) + index * Chunk::kBytes);
  }

  // Keeps the addresses valid, but they no longer lead to the file. A signal handler may call this.
  void detach() const {
    mmap(data, bytes, PROT_READ | PROT_WRITE, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  }
};

using Mappings = std::vector<std::shared_ptr<Mapping>>;

// A store that knows who has its chunks, so that it can take them back from threads that have fallen idle.
class LeasingStore : public Store {
 public:
  std::mutex mutex;  // a fork holds it too

  Chunk* renew(Lease& lease, uint32_t torch_thread) final {
    const std::lock_guard lock(mutex);
    revoke(lease);
    leases_.reserve(leases_.size() + 1);
    Chunk* chunk = claim(torch_thread == Chunk::kSamplers);
    if (!chunk) return nullptr;
    chunk->serial = 0;
    chunk->published = 0, chunk->retired_at = 0;
    chunk->thread = this_thread_id(), chunk->torch_thread = torch_thread;
    chunk->serial = ++last_serial_;
    lease = kWriting;
    leases_.push_back(&lease);
    return chunk;
  }

  void release(Lease& lease) final {
    const std::lock_guard lock(mutex);
    revoke(lease);
  }

  // In a forked child the writers' threads are gone, perhaps in the middle of a record.
  void forget_writers() {
    for (Lease* lease : std::exchange(leases_, {})) *lease = nullptr;
  }

 protected:
  ~LeasingStore() = default;

  // These need the mutex.

  virtual Chunk* claim(bool is_for_samples) = 0;

  Chunk* revoke(Lease& lease) {
    const auto place = std::find(leases_.begin(), leases_.end(), &lease);
    if (place == leases_.end()) return nullptr;
    leases_.erase(place);
    Chunk* chunk = lease;
    for (; chunk == kWriting || !lease.compare_exchange_strong(chunk, nullptr); chunk = lease) {
      std::this_thread::yield();
    }
    chunk->retired_at = raw_clock_ns();
    return chunk;
  }

  void revoke_all() {
    while (!leases_.empty()) revoke(*leases_.front());
  }

  std::vector<Lease*> leases_;

 private:
  uint64_t last_serial_ = 0;
};

// A store that grows for as long as threads write.
class Heap final : public LeasingStore {
 public:
  void open() {
    close();
    const std::lock_guard lock(mutex);
    is_open_ = true, lost_ = 0;
  }

  void close() {
    const std::lock_guard lock(mutex);
    revoke_all();
    is_open_ = false, kept_ = {};
  }

  // Hands over all that has been written. Writers go on in new chunks.
  Mappings drain() {
    const std::lock_guard lock(mutex);
    revoke_all();
    return std::exchange(kept_, {});
  }

  uint64_t count_records() {
    const std::lock_guard lock(mutex);
    uint64_t count = 0;
    for (const auto& kept : kept_) count += kept->chunk()->published;
    return count;
  }

  void count_loss() override { ++lost_; }
  uint64_t take_lost() { return lost_.exchange(0); }

  void set_backed_up(bool is_backed_up) {
    const std::lock_guard lock(mutex);
    is_backed_up_ = is_backed_up, fresh_ = {};
  }

  // Returns the chunks that the backup has not yet been told of.
  Mappings take_fresh() {
    const std::lock_guard lock(mutex);
    return std::exchange(fresh_, {});
  }

 private:
  Chunk* claim(bool) override {
    const auto memory = is_open_ ? Mapping::make(Chunk::kBytes) : nullptr;
    if (!memory) return nullptr;
    kept_.push_back(memory);
    if (is_backed_up_) fresh_.push_back(memory);
    return memory->chunk();
  }

  bool is_open_ = false, is_backed_up_ = false;
  Mappings kept_, fresh_;
  std::atomic<uint64_t> lost_{0};
};

// A store that uses the chunks of a flight recorder's file again and again.
class Ring final : public LeasingStore {
 public:
  void open(std::shared_ptr<Mapping> file) {
    close();
    const std::lock_guard lock(mutex);
    file_ = std::move(file), used_ = 0, last_claim_ = 0;
  }

  void close() {
    const std::lock_guard lock(mutex);
    revoke_all();
    if (file_) std::exchange(file_, nullptr)->detach();
  }

  void count_loss() override {
    const std::lock_guard lock(mutex);
    if (file_) ++header().lost;
  }

  // Returns false once this file is no longer the ring's.
  bool beat(const Mapping* file) {
    const std::lock_guard lock(mutex);
    if (file_.get() == file) header().beat();
    return file_.get() == file;
  }

  // Returns the time of a request that has not been met, or 0.
  int64_t request_for_gpu_records() {
    const std::lock_guard lock(mutex);
    return file_ && header().gpu_asked_at != header().gpu_given_for ? header().gpu_asked_at.load() : 0;
  }

  void note_gpu_records_given(int64_t request) {
    const std::lock_guard lock(mutex);
    if (file_) header().gpu_given_for = request;
  }

  // Returns when one of the job's own threads last wrote a record, or 0.
  int64_t last_progress() {
    const std::lock_guard lock(mutex);
    int64_t last = 0;
    for (Lease* lease : leases_) {
      Chunk* chunk = *lease;
      if (chunk == kWriting) return 0;
      const Record record = chunk->last();
      if (chunk->torch_thread != Chunk::kSamplers && !record.is_of_gpu()) last = std::max(last, record.time);
    }
    return last;
  }

 private:
  FileHeader& header() { return *static_cast<FileHeader*>(file_->data); }
  uint64_t capacity() const { return file_->bytes / Chunk::kBytes - 1; }

  // Samples go on while a job hangs, and must not push out its last steps however long that lasts.
  Chunk* claim(bool is_for_samples) override {
    constexpr uint64_t kLeastUsed = 32;  // so that a reader has time to copy what is needed when it begins
    if (!file_) return nullptr;
    if (!is_for_samples) last_claim_ = raw_clock_ns();
    const int64_t needed_since = std::min(header().needed_since.load(), last_claim_ - header().keep_ns);
    Chunk* chunk = used_ < kLeastUsed ? nullptr : reuse(needed_since);
    if (!chunk && used_ < capacity()) chunk = file_->chunk(header().used = ++used_);
    if (!chunk && is_for_samples) chunk = reuse(INT64_MAX, true);
    if (!chunk && leases_.size() > capacity() / 2) revoke_idlest();
    if (!chunk) chunk = reuse(INT64_MAX);
#ifdef MADV_POPULATE_WRITE  // one call costs much less than a fault for each page
    if (chunk) madvise(chunk, Chunk::kBytes, MADV_POPULATE_WRITE);
#endif
    return chunk;
  }

  // A thread that is inside a call goes last, since its chunk may show where the job hangs.
  void revoke_idlest() {
    Lease* idlest = nullptr;
    std::pair<bool, int64_t> least{true, INT64_MAX};
    for (Lease* lease : leases_) {
      Chunk* chunk = *lease;
      if (chunk == kWriting) continue;
      const Record last = chunk->last();
      if (const std::pair rank(last.phase == Phase::kBegin, last.time); rank < least) idlest = lease, least = rank;
    }
    if (idlest) revoke(*idlest)->retired_at = std::max<int64_t>(least.second, 1);
  }

  // Takes the chunk that was retired first, if that was before `limit`.
  Chunk* reuse(int64_t limit, bool only_samples = false) {
    Chunk* oldest = nullptr;
    for (uint64_t index = 1; index <= used_; ++index) {
      Chunk* chunk = file_->chunk(index);
      if (only_samples && chunk->torch_thread != Chunk::kSamplers) continue;
      if (const int64_t time = chunk->retired_at; time && time < limit) oldest = chunk, limit = time;
    }
    if (oldest && oldest->torch_thread != Chunk::kSamplers) header().forget_until(oldest->last().time);
    return oldest;
  }

  std::shared_ptr<Mapping> file_;
  uint64_t used_ = 0;
  int64_t last_claim_ = 0;  // by one of the job's own threads
};

}  // namespace kprof::journal
