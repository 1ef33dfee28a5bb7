// What torch and monitors ask of NVML. torch counts devices that way, since NVML does not start the driver, and it asks
// for a device's processes when memory runs out.
//
// NVML sees every physical GPU, whatever CUDA_VISIBLE_DEVICES says. Its header is not among torch's dependencies.
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstring>

#include "core/a100.h"
#include "core/contexts.h"
#include "core/machine.h"

namespace standin {
namespace {

enum NvmlStatus {
  kNvmlSuccess = 0,
  kNvmlUninitialized = 1,
  kNvmlInvalidArgument = 2,
  kNvmlNotSupported = 3,
  kNvmlNotFound = 6,
  kNvmlInsufficientSize = 7,
};

// A device's handle is the address of its element here.
using NvmlDevice = const char*;
const char nvml_devices[kMaxDevices] = {};
std::atomic<bool> nvml_is_initialized = false;

enum NvmlClock { kNvmlGraphicsClock, kNvmlSmClock, kNvmlMemoryClock };
constexpr unsigned long long kNvmlIdle = 0x1, kNvmlThermal = 0x20 | 0x40;
constexpr Time kNvmlSamplePeriod = kSecond / 6;

struct NvmlUtilization {
  unsigned gpu, memory;
};

struct NvmlProcess {
  unsigned pid;
  unsigned long long used_memory;
  unsigned gpu_instance, compute_instance;
};

// Returns this process's context on a GPU, if it has one.
const Context* nvml_context(NvmlDevice device) {
  for (int ordinal = 0; driver_has_started() && !was_forked() && ordinal < device_count(); ++ordinal) {
    if (physical_index(ordinal) == device - nvml_devices && context_of(ordinal).is_active())
      return &context_of(ordinal);
  }
  return nullptr;
}

// Returns the share of the last sample period in which any work ran.
double nvml_busy_share(NvmlDevice device) {
  const std::lock_guard hold(state_lock());
  const Context* context = nvml_context(device);
  if (!context) return 0;
  std::vector<std::pair<Time, Time>> work(context->busy.begin(), context->busy.end());
  std::sort(work.begin(), work.end());
  const Time present = now();
  Time busy = 0, counted_until = present - kNvmlSamplePeriod;
  for (const auto& [start, end] : work) {
    busy += std::max<Time>(std::min(end, present) - std::max(start, counted_until), 0);
    counted_until = std::max(counted_until, end);
  }
  return static_cast<double>(busy) / kNvmlSamplePeriod;
}

unsigned long long nvml_planted_reasons() { return setting("STANDIN_GPU_CLOCK_REASONS", 0); }

template <class T>
int nvml_answer(T* out, std::type_identity_t<T> value) {
  if (!nvml_is_initialized) return kNvmlUninitialized;
  if (!out) return kNvmlInvalidArgument;
  *out = value;
  return kNvmlSuccess;
}

}  // namespace

extern "C" {

int nvmlInit_v2() {
  nvml_is_initialized = true;
  return kNvmlSuccess;
}

int nvmlInit() { return nvmlInit_v2(); }

int nvmlSystemGetCudaDriverVersion_v2(int* out) {
  *out = CUDA_VERSION;
  return kNvmlSuccess;
}

int nvmlDeviceGetCount_v2(unsigned* out) {
  *out = physical_device_count();
  return kNvmlSuccess;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned physical, NvmlDevice* out) {
  if (physical >= static_cast<unsigned>(physical_device_count())) return kNvmlInvalidArgument;
  *out = &nvml_devices[physical];
  return kNvmlSuccess;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char* address, NvmlDevice* out) {
  unsigned bus = 0;
  if (std::sscanf(address, "%*x:%x:", &bus) != 1) return kNvmlInvalidArgument;
  for (int physical = 0; physical < physical_device_count(); ++physical) {
    if (pci_bus_of(physical) == static_cast<int>(bus)) return nvmlDeviceGetHandleByIndex_v2(physical, out);
  }
  return kNvmlNotFound;
}

int nvmlDeviceGetUUID(NvmlDevice device, char* out, unsigned size) {
  const std::string text = uuid_text_of(device - nvml_devices);
  if (text.size() >= size) return kNvmlInsufficientSize;
  std::strcpy(out, text.c_str());
  return kNvmlSuccess;
}

int nvmlDeviceGetComputeRunningProcesses(NvmlDevice, unsigned* count, void* /*processes*/) {
  *count = 0;
  return kNvmlSuccess;
}

int nvmlDeviceGetHandleByUUID(const char* uuid, NvmlDevice* out) {
  for (int physical = 0; physical < physical_device_count(); ++physical) {
    if (uuid_text_of(physical) == uuid) return nvml_answer(out, &nvml_devices[physical]);
  }
  return kNvmlNotFound;
}

int nvmlDeviceGetUtilizationRates(NvmlDevice device, NvmlUtilization* out) {
  const unsigned percent = 100 * nvml_busy_share(device);
  return nvml_answer(out, {percent, percent / 2});
}

int nvmlDeviceGetClockInfo(NvmlDevice, NvmlClock clock, unsigned* out) {
  if (clock > kNvmlMemoryClock) return kNvmlNotSupported;
  return nvml_answer(out, clock == kNvmlMemoryClock ? a100::kMemoryClockKhz / 1000 : clock_mhz());
}

int nvmlDeviceGetPowerUsage(NvmlDevice device, unsigned* milliwatts) {
  return nvml_answer(milliwatts, 60'000 + 300'000 * nvml_busy_share(device));
}

int nvmlDeviceGetTemperature(NvmlDevice, int sensor, unsigned* out) {
  return sensor ? kNvmlInvalidArgument : nvml_answer(out, nvml_planted_reasons() & kNvmlThermal ? 89 : 45);
}

int nvmlDeviceGetCurrentClocksEventReasons(NvmlDevice device, unsigned long long* out) {
  return nvml_answer(out, nvml_planted_reasons() | (nvml_busy_share(device) ? 0 : kNvmlIdle));
}

int nvmlDeviceGetComputeRunningProcesses_v3(NvmlDevice device, unsigned* count, NvmlProcess* out) {
  constexpr unsigned kNoInstance = 0xFFFFFFFF;
  const std::lock_guard hold(state_lock());
  const unsigned room = *count, own = nvml_context(device) != nullptr;
  if (const int status = nvml_answer(count, own + setting("STANDIN_GPU_OTHER_PROCESSES", 0))) return status;
  if (room < *count) return kNvmlInsufficientSize;
  for (unsigned at = 0; at < *count; ++at) out[at] = {getpid() + 1 - own + at, 1 << 29, kNoInstance, kNoInstance};
  return kNvmlSuccess;
}

// torch looks these up whether or not it needs them.
int nvmlDeviceGetNvLinkRemoteDeviceType() { return kNvmlNotSupported; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return kNvmlNotSupported; }
int nvmlDeviceGetGpuFabricInfoV() { return kNvmlNotSupported; }

}  // extern "C"
}  // namespace standin
