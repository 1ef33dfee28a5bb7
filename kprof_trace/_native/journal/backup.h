// Copies a heap's chunks to a file as they fill, so that a recording outlives a kill. The file is laid out as a ring.
//
// A thread of its own does all the writing, with no GIL, so a slow or full disk never blocks the job.
#pragma once

#include <fcntl.h>

#include <condition_variable>
#include <deque>
#include <optional>

#include "journal/stores.h"
#include "record/descriptors.h"

namespace kprof::journal {

class Backup {
 public:
  static constexpr auto kInterval = std::chrono::milliseconds(500);

  // `first` stands for the file's first chunk: what is changed in it is copied too.
  static std::shared_ptr<Backup> start(std::string path, std::shared_ptr<Mapping> first, Heap& heap) {
    const std::shared_ptr<Backup> backup(new Backup(std::move(path), std::move(first), heap));
    std::thread([backup] { backup->run(); }).detach();
    heap.set_backed_up(true);
    return backup;
  }

  // Copies what has been written so far, and waits at most this long for that.
  void catch_up(std::chrono::duration<double> timeout) {
    std::unique_lock lock(mutex_);
    const uint64_t request = ++requested_;
    changed_.notify_all();
    changed_.wait_for(lock, timeout, [&] { return served_ >= request || is_stopped_; });
  }

  void stop() {
    const std::lock_guard lock(mutex_);
    is_stopped_ = true;
    heap_.set_backed_up(false);
    changed_.notify_all();
  }

 private:
  static constexpr size_t kPage = 4096;

  struct Copy {
    std::shared_ptr<Mapping> memory;
    uint64_t slot = 0;  // in the file, counted from 1
    uint32_t records = 0, descriptions_start = Chunk::kBytes;
  };

  struct FullSlot {
    uint64_t slot;
    int64_t last_time;
  };

  Backup(std::string path, std::shared_ptr<Mapping> first, Heap& heap)
      : path_(std::move(path)), first_(std::move(first)), heap_(heap), first_on_disk_(Chunk::kBytes) {}

  FileHeader& header() { return *static_cast<FileHeader*>(first_->data); }

  void run() {
    take_own_descriptors();
    std::unique_lock lock(mutex_);
    for (;;) {
      changed_.wait_for(lock, kInterval, [&] { return requested_ > served_ || is_stopped_; });
      if (is_stopped_) return;
      const uint64_t request = requested_;
      try {
        for (auto& memory : heap_.take_fresh()) copies_.push_back({std::move(memory)});
        lock.unlock();
        write_all();
      } catch (const std::bad_alloc&) {
        // The job matters more than its backup.
      }
      if (!lock) lock.lock();
      served_ = request;
      changed_.notify_all();
    }
  }

  void write_all() {
    descriptor_ = open(path_.c_str(), O_WRONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
    const auto is_done = [&](Copy& copy) { return write_changes(copy); };
    copies_.erase(std::remove_if(copies_.begin(), copies_.end(), is_done), copies_.end());
    header().beat();
    write_first_chunk();
    if (descriptor_ >= 0) close(descriptor_);
  }

  // Returns whether the chunk will never change again.
  bool write_changes(Copy& copy) {
    Chunk* chunk = copy.memory->chunk();
    const int64_t retired_at = chunk->retired_at;
    const uint32_t published = chunk->published;
    if (published > copy.records && write_records(copy, published, retired_at)) copy.records = published;
    if (!retired_at) return false;
    header().lost += published - copy.records;
    if (copy.slot) full_.push_back({copy.slot, chunk->last().time});
    return true;
  }

  // The chunk's header goes last, since it says how many records there are.
  bool write_records(Copy& copy, uint32_t published, int64_t retired_at) {
    Chunk* chunk = copy.memory->chunk();
    if (!copy.slot && !(copy.slot = free_slot())) return false;
    const size_t start = copy.slot * Chunk::kBytes;
    const Chunk none{}, now{{chunk->serial.load()}, {published}, chunk->thread, {retired_at}, chunk->torch_thread, {}};
    uint32_t descriptions_start = copy.descriptions_start;
    for (const Record* record = chunk->records() + copy.records; record < chunk->records() + published; ++record) {
      if (record->description <= Record::kInFragments) continue;
      descriptions_start = std::min(descriptions_start, record->description * Chunk::kUnit);
    }
    const auto write_part = [&](size_t from, size_t to) {
      return write(reinterpret_cast<char*>(chunk) + from, to - from, start + from);
    };
    const auto offset_of = [](size_t record) { return sizeof(Chunk) + record * sizeof(Record); };
    const bool is_written = (copy.records || write(&none, sizeof none, start)) &&
                            write_part(descriptions_start, copy.descriptions_start) &&
                            write_part(offset_of(copy.records), offset_of(published)) && write(&now, sizeof now, start);
    if (is_written) copy.descriptions_start = descriptions_start;
    return is_written;
  }

  // A slot whose records are in the trace's own file comes first. A full file forgets its oldest.
  uint64_t free_slot() {
    const bool is_saved = !full_.empty() && full_.front().last_time < saved_until_;
    if (!is_saved && header().used < header().capacity) return ++header().used;
    if (full_.empty()) return 0;
    const FullSlot oldest = full_.front();
    full_.pop_front();
    header().forget_until(oldest.last_time);
    return oldest.slot;
  }

  // The header is read first and written last, so that what it points to is there.
  void write_first_chunk() {
    const int64_t saved_until = header().needed_since;
    const char* first = static_cast<char*>(first_->data);
    const std::vector<char> opening(first, first + kPage);
    for (size_t at = kPage; at < Chunk::kBytes; at += kPage) {
      char* known = first_on_disk_.data() + at;
      if (!std::memcmp(known, first + at, kPage)) continue;
      std::memcpy(known, first + at, kPage);
      if (!write(known, kPage, at)) *known = static_cast<char>(~*known);  // so that it is tried again
    }
    if (write(opening.data(), kPage, 0)) saved_until_ = saved_until;
  }

  bool write(const void* data, size_t size, size_t offset) {
    return pwrite(descriptor_, data, size, static_cast<off_t>(offset)) == static_cast<ssize_t>(size);
  }

  const std::string path_;
  const std::shared_ptr<Mapping> first_;
  Heap& heap_;

  std::mutex mutex_;
  std::condition_variable changed_;
  uint64_t requested_ = 0, served_ = 0;
  bool is_stopped_ = false;

  // Only the thread uses these.
  std::vector<char> first_on_disk_;
  std::vector<Copy> copies_;
  std::deque<FullSlot> full_;
  int64_t saved_until_ = 0;
  int descriptor_ = -1;
};

}  // namespace kprof::journal
