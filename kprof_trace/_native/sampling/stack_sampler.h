// Decides whose Python stack to read, and which readings to write.
//
// The recording's thread, and any that has moved lately, is read at every turn. The rest are read a few times a
// second, since a job may have hundreds that only wait.
#pragma once

#include <map>

#include "sampling/output.h"
#include "sampling/periodic.h"
#include "sampling/python_stacks.h"

namespace kprof::sampling {

class StackSampler {
 public:
  StackSampler(Output& output, pid_t main_thread) : output_(output), main_thread_(main_thread) {}

  void sample(bool wants_all) {
    const int64_t now = raw_clock_ns();
    const bool takes_all = wants_all || now - listed_at_ >= kRareNs;
    if (takes_all) list_threads(now);
    for (auto& [id, thread] : threads_) {
      const bool is_moving = now - thread.moved_at < kStillNs;
      if (!takes_all && !is_moving && id != main_thread_) continue;
      const int64_t time = raw_clock_ns();
      auto stack = reader_.stack_of({thread.state, id});
      if (!stack) continue;
      if (*stack != thread.stack) {
        if (thread.seen_at > thread.written_at) write(id, thread, thread.seen_at);  // so that its long stay has an end
        thread.stack = std::move(*stack), thread.moved_at = time;
      } else if (thread.stack.empty() || !(takes_all || is_moving)) {
        thread.seen_at = time;
        continue;
      }
      thread.flags = flags_of(id);
      write(id, thread, time);
    }
  }

 private:
  static constexpr int64_t kRareNs = 250 * kMillisecond, kStillNs = 500 * kMillisecond;

  struct Thread {
    uintptr_t state = 0;
    std::string stack;
    uint16_t flags = 0;
    int64_t moved_at = 0, seen_at = 0, written_at = 0;
  };

  void list_threads(int64_t now) {
    listed_at_ = now;
    std::map<pid_t, uintptr_t> living;
    // The newest come first. A thread that is starting has its parent's id for a moment.
    for (const PythonThread thread : reader_.threads()) living[thread.id] = thread.state;
    for (auto known = threads_.begin(); known != threads_.end();) {
      const bool has_gone = !living.count(known->first);
      if (has_gone && !std::exchange(known->second.stack, {}).empty()) write(known->first, known->second, now);
      known = has_gone ? threads_.erase(known) : std::next(known);
    }
    for (const auto& [id, state] : living) threads_[id].state = state;
  }

  // A thread's state is the letter after its name, which is in parentheses.
  uint16_t flags_of(pid_t id) const {
    const std::string stat = id == main_thread_ ? main_stat_.text(64) : File(thread_file(id, "stat")).text(64);
    const size_t at = stat.rfind(')');
    const bool is_asleep =
        at != std::string::npos && at + 2 < stat.size() && (stat[at + 2] == 'S' || stat[at + 2] == 'D');
    return journal::kAsleep * is_asleep | journal::kMainThread * (id == main_thread_);
  }

  void write(pid_t id, Thread& thread, int64_t time) {
    thread.seen_at = thread.written_at = time;
    output_.write({time, 0, id, thread.flags, journal::Phase::kInstant, journal::Tag::kStack},
                  journal::Description(thread.stack));
  }

  Output& output_;
  const pid_t main_thread_;
  const File main_stat_{thread_file(main_thread_, "stat")};
  StackReader reader_;
  std::map<pid_t, Thread> threads_;
  int64_t listed_at_ = 0;
};

}  // namespace kprof::sampling
