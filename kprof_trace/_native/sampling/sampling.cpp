// Runs a recording's samplers, each on a thread of its own. They read /proc, so other systems have none.
#include "python.h"

#ifdef __linux__
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "journal/journals.h"
#include "sampling/cpu_sampler.h"
#include "sampling/crashes.h"
#include "sampling/gpu_sampler.h"
#include "sampling/stack_sampler.h"

namespace kprof::sampling {
namespace {

constexpr Periodic::Settings kStacks{"kprof stacks", 10 * kMillisecond, 0.0015, true};
constexpr Periodic::Settings kCpu{"kprof cpu", 100 * kMillisecond, 0.0005, true};
constexpr Periodic::Settings kGpus{"kprof gpus", 200 * kMillisecond, 0.0005, false};  // NVML's descriptors are shared
constexpr int64_t kPatienceNs = 200 * kMillisecond;

// The handler of a crash may not allocate, so the thread of the stacks writes for it.
struct Crash {
  std::shared_ptr<Periodic> writer;
  std::atomic<const char*> signal = nullptr;
  std::atomic<pid_t> thread = 0;
}& crash = *new Crash;

void on_crash(const char* signal) {
  crash.thread = journal::this_thread_id(), crash.signal = signal;
  crash.writer->take_turn(2 * kPatienceNs);
}

class Samplers {
 public:
  Samplers(journal::Slot slot, pid_t main_thread)
      : output_(std::make_shared<Output>(journal::store_of(slot))), main_thread_(main_thread) {}

  void start_stacks(bool notes_crashes, bool handlers_are_fatal) {
    auto work = lazily<StackSampler>(main_thread_);
    stacks_ = add(kStacks, [=, output = output_, save = journal::backup_saver()](bool is_awaited) mutable {
      const char* signal = notes_crashes ? crash.signal.exchange(nullptr) : nullptr;
      work().sample(is_awaited || signal);
      if (!signal) return;
      journal::Description description(signal);
      description.add("how it ended", Type::kText, "signal");
      output->write({raw_clock_ns(), 0, crash.thread, 0, journal::Phase::kInstant, journal::Tag::kEnding}, description);
      save();
    });
    if ((notes_crashes_ = notes_crashes)) crash.writer = stacks_, crashes::listen(on_crash, handlers_are_fatal);
  }

  void start_cpu(double quota, std::string cpu_stat, int64_t memory_limit) {
    auto work = lazily<CpuSampler>(main_thread_, Limits{quota, std::move(cpu_stat), memory_limit});
    add(kCpu, [work](bool) mutable { work().sample(); });
  }

  void start_gpus() {
    add(kGpus, [work = lazily<GpuSampler>()](bool is_last) mutable {
      if (!is_last) work().sample();
    });
  }

  void sample_stacks() {
    if (stacks_) stacks_->take_turn(kPatienceNs);
  }

  // In a forked child the threads are gone, and one may have held the output's lock.
  void stop() {
    if (std::exchange(notes_crashes_, false)) crashes::stop_listening();
    if (process_ != getpid()) return;
    for (const auto& thread : std::exchange(threads_, {})) thread->stop(kPatienceNs);
    output_->close();
  }

 private:
  // A sampler opens its files on its own thread.
  template <class Sampler, class... Arguments>
  std::function<Sampler&()> lazily(Arguments... arguments) {
    return [=, output = output_, made = std::shared_ptr<Sampler>()]() mutable -> Sampler& {
      return *(made ? made : made = std::make_shared<Sampler>(*output, arguments...));
    };
  }

  std::shared_ptr<Periodic> add(Periodic::Settings settings, std::function<void(bool)> work) {
    return threads_.emplace_back(Periodic::start(settings, std::move(work)));
  }

  const std::shared_ptr<Output> output_;
  const pid_t main_thread_, process_ = getpid();
  std::vector<std::shared_ptr<Periodic>> threads_;
  std::shared_ptr<Periodic> stacks_;
  bool notes_crashes_ = false;
};

thread_local bool holds_nvml_for_fork = false;

void before_fork() { holds_nvml_for_fork = nvml_mutex.try_lock_for(std::chrono::seconds(1)); }

void after_fork() {
  if (holds_nvml_for_fork) nvml_mutex.unlock();
}

std::optional<std::string> own_stack() {
  const auto id = static_cast<pid_t>(journal::this_thread_id());
  return StackReader().stack_of({reinterpret_cast<uintptr_t>(PyThreadState_Get()), id});
}

}  // namespace
}  // namespace kprof::sampling
#endif

void kprof::bind_sampling([[maybe_unused]] nb::module_& module) {
#ifdef __linux__
  using namespace sampling;
  pthread_atfork(before_fork, after_fork, after_fork);
  module.def("read_own_stack", &own_stack);
  module.def("has_spare_core", [] { return has_spare_core.load(); });
  module.def("line_reader", [](std::vector<std::string> libraries) {
    set_libraries(std::move(libraries));
    return reinterpret_cast<uintptr_t>(&own_line);
  });
  nb::class_<Samplers>(module, "Samplers")
      .def(nb::init<journal::Slot, pid_t>())
      .def("start_stacks", &Samplers::start_stacks)
      .def("start_cpu", &Samplers::start_cpu)
      .def("start_gpus", &Samplers::start_gpus)
      .def("sample_stacks", &Samplers::sample_stacks)
      .def("stop", &Samplers::stop);
#else
  module.def("has_spare_core", [] { return true; });
#endif
}
