// Reads the state of the NVIDIA GPUs that the job uses, through NVML. It only ever asks: it sets nothing, and it starts
// neither the driver nor a context. The numbers here are those of nvml.h.
#pragma once

#include <dlfcn.h>

#include <chrono>
#include <cstdio>
#include <map>

#include "sampling/output.h"
#include "sampling/periodic.h"

namespace kprof::sampling {

// A fork waits for this, so that the child does not inherit one of NVML's locks in use.
inline std::timed_mutex nvml_mutex;

class GpuSampler {
 public:
  explicit GpuSampler(Output& output) : output_(output) {}

  void sample() {
    const std::lock_guard lock(nvml_mutex);
    const int64_t now = raw_clock_ns();
    // Listing a GPU's processes is the slowest of these calls.
    const bool is_thorough = gpus_.empty() || now - thorough_at_ >= kSecond;
    if (is_thorough) thorough_at_ = now, find_gpus();
    for (const auto& [ordinal, gpu] : gpus_) {
      if (gpu) read(ordinal, gpu, is_thorough);
    }
  }

 private:
  using Handle = void*;
  static constexpr int kInsufficientSize = 7, kSmClock = 1, kMemoryClock = 2, kDieSensor = 0;
  static constexpr unsigned long long kPower = 0x4, kHardware = 0x8, kHeat = 0x20 | 0x40, kPowerBrake = 0x80;
  static constexpr unsigned long long kSetting = 0x2 | 0x10 | 0x100 | 0x200 | 0x400;

  // Returns the function's status, or -1 if the library lacks it.
  template <class... Arguments>
  static int call(void* library, const char* name, Arguments... arguments) {
    const auto function = reinterpret_cast<int (*)(Arguments...)>(library ? dlsym(library, name) : nullptr);
    return function ? function(arguments...) : -1;
  }

  // CUDA's ordinals are not NVML's indices, so a GPU is found by its UUID.
  void find_gpus() {
    if (!cuda_) cuda_ = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    int count = 0;
    if (call(cuda_, "cuDeviceGetCount", &count)) return;
    for (int ordinal = 0; ordinal < count; ++ordinal) {
      int device = 0, is_active = 0;
      unsigned flags = 0;
      uint8_t uuid[16];
      if (gpus_.count(ordinal) || call(cuda_, "cuDeviceGet", &device, ordinal) ||
          call(cuda_, "cuDevicePrimaryCtxGetState", device, &flags, &is_active) || !is_active ||
          call(cuda_, "cuDeviceGetUuid_v2", uuid, device)) {
        continue;
      }
      if (gpus_.empty() && (nvml_ = dlopen("libnvidia-ml.so.1", RTLD_NOW))) call(nvml_, "nvmlInit_v2");
      Handle found = nullptr;
      gpus_[ordinal] = call(nvml_, "nvmlDeviceGetHandleByUUID", text_of(uuid).c_str(), &found) ? nullptr : found;
    }
  }

  static std::string text_of(const uint8_t (&uuid)[16]) {
    std::string text = "GPU";
    for (int at = 0; at < 16; ++at) {
      char digits[4];
      std::snprintf(digits, sizeof digits, at % 2 || at == 2 || at > 10 ? "%02x" : "-%02x", uuid[at]);
      text += digits;
    }
    return text;
  }

  void read(int ordinal, Handle gpu, bool is_thorough) {
    const int64_t now = raw_clock_ns();
    const auto add = [&](const char* gauge, double value) { output_.add_reading(gauge, now, now, value, ordinal); };
    unsigned value = 0, utilization[2] = {};
    if (!call(nvml_, "nvmlDeviceGetUtilizationRates", gpu, utilization)) add("GPU_BUSY", utilization[0]);
    if (!call(nvml_, "nvmlDeviceGetClockInfo", gpu, kSmClock, &value)) add("SM_CLOCK", value);
    if (!call(nvml_, "nvmlDeviceGetClockInfo", gpu, kMemoryClock, &value)) add("MEMORY_CLOCK", value);
    if (!call(nvml_, "nvmlDeviceGetPowerUsage", gpu, &value)) add("POWER", value / 1000.0);
    if (!call(nvml_, "nvmlDeviceGetTemperature", gpu, kDieSensor, &value)) add("TEMPERATURE", value);
    unsigned long long reasons = 0;
    if (!call(nvml_, "nvmlDeviceGetCurrentClocksEventReasons", gpu, &reasons) ||
        !call(nvml_, "nvmlDeviceGetCurrentClocksThrottleReasons", gpu, &reasons)) {
      add("POWER_CAP", !!(reasons & kPower)), add("HEAT", !!(reasons & kHeat));
      add("POWER_BRAKE", !!(reasons & kPowerBrake)), add("CLOCK_SETTING", !!(reasons & kSetting));
      add("HARDWARE_SLOWDOWN", reasons & kHardware && !(reasons & (kHeat | kPowerBrake)));
    }
    if (is_thorough) others_[ordinal] = count_others(gpu);
    add("OTHER_PROCESSES", others_[ordinal]);
  }

  // In a container NVML gives the host's pids, so only the count is of use. This process is one of them.
  unsigned count_others(Handle gpu) const {
    struct Process {
      unsigned pid;
      unsigned long long memory;
      unsigned gpu_instance, compute_instance;
    } processes[64];
    unsigned count = std::size(processes);
    const int status = call(nvml_, "nvmlDeviceGetComputeRunningProcesses_v3", gpu, &count, processes);
    return (!status || status == kInsufficientSize) && count ? count - 1 : 0;
  }

  Output& output_;
  void *cuda_ = nullptr, *nvml_ = nullptr;
  std::map<int, Handle> gpus_;  // null for one that NVML does not know, such as a MIG instance
  std::map<int, unsigned> others_;
  int64_t thorough_at_ = 0;
};

}  // namespace kprof::sampling
