// Reads what the kernel counts of this process and of its cores. proc(5) and the kernel's sched-stats and cgroup
// documents describe the files.
#pragma once

#include <sched.h>
#include <sys/resource.h>

#include <cstring>
#include <map>
#include <numeric>

#include "sampling/files.h"
#include "sampling/output.h"
#include "sampling/periodic.h"

namespace kprof::sampling {

struct Limits {
  double cores = 0;      // that the cgroup's quota allows, or 0
  std::string cpu_stat;  // the path of that cgroup's statistics
  int64_t memory = 0;    // in bytes, or 0
};

class CpuSampler {
 public:
  CpuSampler(Output& output, pid_t main_thread, Limits limits)
      : output_(output), main_thread_(main_thread), limits_(std::move(limits)) {}

  // Each reading is the mean since the one before. The kernel counts idle time in hundredths of a second, so a much
  // shorter interval gets none.
  void sample() {
    if (before_.time && raw_clock_ns() - before_.time < kShortestNs) return;
    const Totals before = std::exchange(before_, read_totals());
    if (before.time) write(before, before_);
  }

 private:
  static constexpr int64_t kShortestNs = 50 * kMillisecond;
  static constexpr double kBusyShare = 0.1;      // of the time, that a busy thread runs or waits for a core
  static constexpr double kLeastRunning = 0.01;  // a sampler may wait for long, but runs for less
  static constexpr double kSpareCores = 0.5;
  static constexpr int kGenerations = 2;  // workers may be the children of a fork server

  struct ThreadTimes {
    int64_t running = 0, waiting = 0;
  };
  struct CoreTicks {
    int64_t all = 0, idle = 0, stolen = 0;
  };
  struct Totals {
    int64_t time = 0, used = 0, faults = 0, major_faults = 0, periods = 0, throttled_periods = 0;
    std::map<pid_t, ThreadTimes> threads;
    std::map<pid_t, int64_t> children;
    std::map<int, CoreTicks> cores;
  };

  Totals read_totals() const {
    Totals totals;
    totals.time = raw_clock_ns(), totals.used = read_clock(CLOCK_PROCESS_CPUTIME_ID);
    rusage usage{};
    getrusage(RUSAGE_SELF, &usage);
    totals.faults = usage.ru_minflt + usage.ru_majflt, totals.major_faults = usage.ru_majflt;
    for (const pid_t thread : threads_of(getpid())) {
      const auto times = integers_in(File(thread_file(thread, "schedstat")).text().c_str());
      if (times.size() >= 2 && times[0]) totals.threads[thread] = {times[0], times[1]};
    }
    add_children(thread_file(main_thread_, "children"), kGenerations, totals);

    const std::string stat = stat_.text(stat_bytes_);
    for (const char* line = stat.c_str(); (line = std::strstr(line, "\ncpu")); ++line) {
      const auto row = integers_in(line + 4);  // the core, user, nice, system, idle, iowait, irq, softirq and steal
      if (row.size() < 9) continue;
      totals.cores[row[0]] = {std::accumulate(&row[1], &row[8] + 1, int64_t{0}), row[4] + row[5], row[8]};
    }
    const std::string of_group = cpu_stat_.text();
    const auto figure = [&](const char* name) {
      const char* found = std::strstr(of_group.c_str(), name);
      return found ? std::atoll(found + std::strlen(name)) : 0;
    };
    totals.periods = figure("nr_periods"), totals.throttled_periods = figure("nr_throttled");
    return totals;
  }

  static void add_children(const std::string& list, int generations, Totals& totals) {
    for (const int64_t child : integers_in(File(list).text(4096).c_str())) {
      clockid_t clock;
      if (!clock_getcpuclockid(child, &clock)) totals.children[child] = read_clock(clock);
      const std::string pid = std::to_string(child);
      if (generations > 1) add_children("/proc/" + pid + "/task/" + pid + "/children", generations - 1, totals);
    }
  }

  // What is new since the last reading counts from zero.
  template <class Map>
  static typename Map::mapped_type earlier(const Map& map, typename Map::key_type key) {
    const auto found = map.find(key);
    return found == map.end() ? typename Map::mapped_type{} : found->second;
  }

  void write(const Totals& before, const Totals& now) {
    const auto add = [&](const char* gauge, double value) { output_.add_reading(gauge, before.time, now.time, value); };
    const double length = now.time - before.time;

    cpu_set_t allowed{}, own;  // OpenMP may have bound each thread to a core of its own
    sched_getaffinity(main_thread_, sizeof allowed, &allowed);
    double waiting = 0, busy_threads = 0;
    for (const auto& [thread, times] : now.threads) {
      const ThreadTimes first = earlier(before.threads, thread);
      const double ran = (times.running - first.running) / length, waited = (times.waiting - first.waiting) / length;
      if (thread == main_thread_) add("MAIN_RUNNING", 100 * ran), add("MAIN_WAITING", 100 * waited);
      if (ran + waited < kBusyShare || ran < kLeastRunning) continue;
      waiting += waited, ++busy_threads;
      if (!sched_getaffinity(thread, sizeof own, &own)) CPU_OR(&allowed, &allowed, &own);
    }
    if (!now.threads.empty()) add("WAITING", waiting), add("BUSY_THREADS", busy_threads);

    const double used = (now.used - before.used) / length, cores = CPU_COUNT(&allowed);
    double children = 0;
    for (const auto& [child, time] : now.children) {
      children += std::max<int64_t>(time - earlier(before.children, child), 0) / length;
    }
    add("USED", used), add("CHILDREN", children);
    if (cores) add("CORES", cores);

    CoreTicks ticks;
    for (const auto& [core, last] : now.cores) {
      if (!CPU_ISSET(core, &allowed) || !before.cores.count(core)) continue;
      const CoreTicks& first = before.cores.at(core);
      ticks.all += last.all - first.all, ticks.idle += last.idle - first.idle,
          ticks.stolen += last.stolen - first.stolen;
    }
    const bool is_near_quota = limits_.cores && used + children + kSpareCores > limits_.cores;
    has_spare_core = cores * ticks.idle > kSpareCores * ticks.all && !is_near_quota;
    if (ticks.all > 0) {
      const double idle = cores * ticks.idle / ticks.all, stolen = cores * ticks.stolen / ticks.all;
      add("IDLE", idle), add("STOLEN", stolen), add("OTHERS", std::max(cores - idle - stolen - used - children, 0.0));
    }
    if (limits_.cores) {
      const double periods = std::max<int64_t>(now.periods - before.periods, 1);
      add("QUOTA", limits_.cores), add("THROTTLED", 100 * (now.throttled_periods - before.throttled_periods) / periods);
    }

    add("FAULTS", (now.faults - before.faults) * kSecond / length);
    add("MAJOR_FAULTS", (now.major_faults - before.major_faults) * kSecond / length);
    if (const auto pages = integers_in(statm_.text().c_str()); pages.size() > 1) {
      add("RESIDENT", pages[1] * sysconf(_SC_PAGESIZE));
    }
    if (limits_.memory) add("MEMORY_LIMIT", limits_.memory);
  }

  Output& output_;
  const pid_t main_thread_;
  const Limits limits_;
  const File stat_{"/proc/stat"}, statm_{"/proc/self/statm"}, cpu_stat_{limits_.cpu_stat};
  const size_t stat_bytes_ = 160 * (sysconf(_SC_NPROCESSORS_CONF) + 1);  // enough for the lines of the cores
  Totals before_;
};

}  // namespace kprof::sampling
