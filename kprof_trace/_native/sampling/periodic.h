// A thread that does something from time to time, with no GIL, and so rarely that it takes a set share of one core.
#pragma once

#include <linux/futex.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <functional>
#include <memory>
#include <random>
#include <thread>

#include "record/clock.h"
#include "record/descriptors.h"

namespace kprof::sampling {

constexpr int64_t kMillisecond = 1'000'000, kSecond = 1000 * kMillisecond;

// Returns -1 if the clock is of a process that has ended.
inline int64_t read_clock(clockid_t clock) {
  timespec time;
  return clock_gettime(clock, &time) ? -1 : time.tv_sec * kSecond + time.tv_nsec;
}

// While the job leaves a core idle, the samplers take less from it, and so may use more.
inline std::atomic<bool> has_spare_core = false;

class Periodic {
 public:
  struct Settings {
    const char* name;
    int64_t shortest_period_ns;
    double cpu_share;
    bool has_own_descriptors;
  };

  // `work` is told whether someone waits for this turn. It is destroyed on the thread.
  static std::shared_ptr<Periodic> start(Settings settings, std::function<void(bool)> work) {
    auto periodic = std::make_shared<Periodic>();
    std::thread([periodic, settings, work = std::move(work)] { periodic->run(settings, work); }).detach();
    return periodic;
  }

  // Has the thread take a turn now, and waits at most this long for it. A signal handler may call this.
  void take_turn(int64_t timeout_ns) {
    const int32_t request = ++requested_;
    wake(requested_);
    const int64_t deadline = raw_clock_ns() + timeout_ns;
    for (int32_t served; (served = served_) < request && raw_clock_ns() < deadline;) {
      wait(served_, served, deadline - raw_clock_ns());
    }
  }

  // The thread takes a last turn.
  void stop(int64_t timeout_ns) {
    last_request_ = requested_ + 1;
    take_turn(timeout_ns);
  }

 private:
  using Counter = std::atomic<int32_t>;
  static constexpr double kWithSpareCore = 2.5, kMemoryNs = 300 * kMillisecond;

  static void wake(Counter& counter) { syscall(SYS_futex, &counter, FUTEX_WAKE_PRIVATE, INT32_MAX); }

  static void wait(Counter& counter, int32_t while_it_is, int64_t timeout_ns) {
    const timespec timeout{timeout_ns / kSecond, timeout_ns % kSecond};
    syscall(SYS_futex, &counter, FUTEX_WAIT_PRIVATE, while_it_is, &timeout);
  }

  void run(Settings settings, const std::function<void(bool)>& work) {
    pthread_setname_np(pthread_self(), settings.name);
    if (settings.has_own_descriptors) take_own_descriptors();
    std::minstd_rand chance(raw_clock_ns());
    std::uniform_real_distribution<double> jitter(0.7, 1.3);  // lest it fall into step with the job
    double usual_cost = 0, period = kMemoryNs;
    for (int64_t spent = -1;;) {
      const int32_t request = requested_;
      try {
        work(request > served_);
      } catch (const std::exception&) {
        // Memory is short. The job matters more than one sample.
      }
      served_ = request;
      wake(served_);
      if (request >= last_request_) return;
      const int64_t before = std::exchange(spent, read_clock(CLOCK_THREAD_CPUTIME_ID));
      // One costly turn, as among imports, must not keep the rate low for long.
      const double weight = usual_cost ? std::clamp(period / kMemoryNs, 0.125, 0.75) : 1;
      if (before >= 0) usual_cost += weight * (spent - before - usual_cost);
      const double share = settings.cpu_share * (has_spare_core ? kWithSpareCore : 1);
      const double shortest = settings.shortest_period_ns;
      period = std::clamp(usual_cost / share, shortest, 100 * shortest);
      wait(requested_, request, static_cast<int64_t>(period * jitter(chance)));
    }
  }

  Counter requested_ = 0, served_ = 0, last_request_ = INT32_MAX;
};

}  // namespace kprof::sampling
