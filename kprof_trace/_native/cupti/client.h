// Lends CUPTI its buffers, and translates those that come back. Nothing here needs the GIL, or calls CUDA.
//
// CUPTI calls from any thread, also after a recording has ended, so there is one client and it is never destroyed.
// Only the client's own thread flushes. A flush that never returns therefore holds up nobody.
#pragma once

#include <algorithm>
#include <map>
#include <mutex>

#include "cupti/translator.h"
#include "journal/stores.h"
#include "sampling/periodic.h"

namespace kprof::cupti {

struct Functions {
  int (*flush_all)(uint32_t is_forced);
  int (*get_next_record)(uint8_t* buffer, size_t used, void** record);
  int (*get_num_dropped_records)(void* context, uint32_t stream, size_t* count);
};

class Client {
 public:
  static Client& the() { return *instance_; }

  // A forked child has none of the threads, and one of them may have held a lock.
  static void forget() { instance_ = new Client; }

  // The callbacks that CUPTI is given.

  static void lend(uint8_t** buffer, size_t* size, size_t* most_records) {
    *buffer = the().take_buffer();
    *size = *buffer ? the().usable_bytes_.load() : 0, *most_records = 0;
  }

  static void take_back(void*, uint32_t, uint8_t* buffer, size_t, size_t used) { the().read(buffer, used); }

  static uint64_t raw_clock() { return raw_clock_ns(); }

  // CUPTI cannot be given its own clock back, so it gets this, which is the same.
  static uint64_t default_clock() { return sampling::read_clock(CLOCK_REALTIME); }

  void start(Functions functions, CallNames names, journal::Ring& ring) {
    const std::lock_guard lock(mutex_);
    functions_ = functions, names_ = std::move(names), open_captures_ = 0;
    flusher_ = sampling::Periodic::start(kFlusher, [this, functions, &ring](bool) { flush_now(functions, ring); });
  }

  void stop() {
    if (flusher_) std::exchange(flusher_, nullptr)->stop(kPatienceNs);
    const std::lock_guard lock(buffers_mutex_);
    for (uint8_t* buffer : std::exchange(spare_, {})) std::free(buffer);
  }

  // A flight recorder and a recording on request may both be open.
  void open(journal::Store& store) {
    const std::lock_guard lock(mutex_);
    outputs_.try_emplace(&store, store, names_);
  }

  void close(journal::Store& store) {
    const std::lock_guard lock(mutex_);
    outputs_.erase(&store);
  }

  // Only a forced flush hands over a buffer that has unfinished work, whose times are then lost for good.
  void flush(bool is_forced) {
    if (is_forced) must_force_ = true;
    if (flusher_) flusher_->take_turn(kPatienceNs);
  }

  // As far as the calls that have been handed over show.
  bool is_capturing() {
    const std::lock_guard lock(mutex_);
    return open_captures_ > 0;
  }

 private:
  static constexpr size_t kBufferBytes = 1 << 20, kFewestBytes = 32 << 10, kMostSpare = 4;
  static constexpr int64_t kPatienceNs = 2 * sampling::kSecond, kHungNs = 30 * sampling::kSecond;
  static constexpr sampling::Periodic::Settings kFlusher{"kprof cupti", 200 * sampling::kMillisecond, 1, false};
  static Client* instance_;

  // It comes from malloc, since a client that takes CUPTI over may be handed it, and free it.
  uint8_t* take_buffer() {
    const std::lock_guard lock(buffers_mutex_);
    uint8_t* buffer = spare_.empty() ? static_cast<uint8_t*>(std::malloc(kBufferBytes)) : spare_.back();
    if (!spare_.empty()) spare_.pop_back();
    try {
      if (buffer) lent_[buffer] = raw_clock_ns(), ++lent_in_turn_;
    } catch (const std::bad_alloc&) {
      std::free(std::exchange(buffer, nullptr));
    }
    return buffer;
  }

  void read(uint8_t* buffer, size_t used) {
    if (const std::lock_guard lock(buffers_mutex_); !lent_.count(buffer)) return;  // it is an earlier client's
    try {
      const std::lock_guard lock(mutex_);
      for (void* record = nullptr; !functions_.get_next_record(buffer, used, &record);) {
        count_captures(record);
        for (auto& [store, output] : outputs_) output.add(record);
      }
      size_t dropped = 0;
      if (!functions_.get_num_dropped_records(nullptr, 0, &dropped)) dropped_ += dropped;
    } catch (const std::bad_alloc&) {
      ++dropped_;
    }
    const std::lock_guard lock(buffers_mutex_);
    lent_.erase(buffer);
    spare_.size() < kMostSpare ? spare_.push_back(buffer) : std::free(buffer);
  }

  void count_captures(const void* record) {
    const Kind kind = *static_cast<const Kind*>(record);
    if (kind != Kind::kRuntimeCall && kind != Kind::kDriverCall) return;
    const auto name = names_.find(call_key(kind, static_cast<const Call*>(record)->callback));
    if (name == names_.end() || name->second.find("Capture") == std::string::npos) return;
    open_captures_ = name->second.find("EndCapture") == std::string::npos ? open_captures_ + 1 : 0;
  }

  // A kernel that never ends keeps its buffer back. So a dump forces a flush, and so does a job that seems to hang,
  // in case it is killed.
  void flush_now(const Functions& functions, journal::Ring& ring) {
    const int64_t began = raw_clock_ns(), request = ring.request_for_gpu_records(), moved_at = ring.last_progress();
    const bool has_just_hung = moved_at && began - moved_at > kHungNs && hung_since_.exchange(moved_at) != moved_at;
    functions.flush_all(must_force_.exchange(false) || request || has_just_hung);
    int64_t until = began;
    {
      const std::lock_guard lock(buffers_mutex_);
      for (const auto& [buffer, since] : lent_) until = std::min(until, since);
      fit_buffers(std::exchange(lent_in_turn_, 0));
    }
    const std::lock_guard lock(mutex_);
    const uint64_t dropped = dropped_.exchange(0);
    for (auto& [store, output] : outputs_) output.note_delivery(until, dropped);
    if (request) ring.note_gpu_records_given(request);
  }

  // On a busy GPU a buffer always has unfinished work until it is full, and a kill loses what it holds. So it should
  // fill a few times between two flushes.
  void fit_buffers(size_t lent) {
    const size_t bytes = usable_bytes_ * lent / 3;
    if (lent < 2 || lent > 6)
      usable_bytes_ = std::clamp(bytes / kFewestBytes * kFewestBytes, kFewestBytes, kBufferBytes);
  }

  std::shared_ptr<sampling::Periodic> flusher_;  // only the callers of `start`, `flush` and `stop` use it, in turn
  std::atomic<bool> must_force_ = false;
  std::atomic<uint64_t> dropped_ = 0;
  std::atomic<int64_t> hung_since_ = 0;

  std::mutex mutex_;
  Functions functions_{};
  CallNames names_;
  std::map<journal::Store*, Translator> outputs_;
  int open_captures_ = 0;

  std::mutex buffers_mutex_;          // apart, so that a launch that needs a buffer does not wait for a translation
  std::map<uint8_t*, int64_t> lent_;  // each with the time at which it was
  std::vector<uint8_t*> spare_;
  size_t lent_in_turn_ = 0;
  std::atomic<size_t> usable_bytes_ = kFewestBytes;
};

inline Client* Client::instance_ = new Client;

}  // namespace kprof::cupti
