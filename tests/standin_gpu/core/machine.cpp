#include "core/machine.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <optional>

#include "core/a100.h"
#include "core/base.h"

namespace standin {
namespace {

constexpr int kDefaultDeviceCount = 2;
constexpr int kFirstUuidByte = 0xA0;
constexpr int kFirstPciBus = 7;

// Any start of a UUID will do, if only one GPU has it.
std::optional<int> find_by_uuid(const std::string& start) {
  std::optional<int> found;
  for (int physical = 0; physical < physical_device_count(); ++physical) {
    if (!uuid_text_of(physical).starts_with(start)) continue;
    if (found) return std::nullopt;
    found = physical;
  }
  return found;
}

std::optional<int> find_by_index(const std::string& digits) {
  char* end = nullptr;
  const long index = std::strtol(digits.c_str(), &end, 10);
  if (end == digits.c_str() || index < 0 || index >= physical_device_count()) return std::nullopt;
  return index;
}

}  // namespace

int physical_device_count() {
  return std::clamp<double>(setting("STANDIN_GPU_DEVICES", kDefaultDeviceCount), 0, kMaxDevices);
}

CUuuid uuid_of(int physical) {
  CUuuid uuid;
  std::memset(uuid.bytes, kFirstUuidByte + physical, sizeof uuid.bytes);
  return uuid;
}

std::string uuid_text_of(int physical) {
  const CUuuid uuid = uuid_of(physical);
  const char* byte = uuid.bytes;
  std::string text = "GPU";
  for (const int group_bytes : {4, 2, 2, 2, 6}) {
    text += '-';
    for (const char* end = byte + group_bytes; byte < end; ++byte) {
      char digits[sizeof "ff"];
      std::snprintf(digits, sizeof digits, "%02x", static_cast<unsigned char>(*byte));
      text += digits;
    }
  }
  return text;
}

int pci_bus_of(int physical) { return kFirstPciBus + physical; }

int clock_mhz() { return std::max<int>(setting("STANDIN_GPU_CLOCK_MHZ", a100::kClockKhz / 1000), 1); }

// The rules are those under "CUDA Environment Variables" in the CUDA Programming Guide: the list holds indices or
// UUIDs, and ends at the first that is invalid. The guide is silent on a repeated GPU, for which torch counts none.
std::vector<int> read_visible_devices() {
  const char* variable = std::getenv("CUDA_VISIBLE_DEVICES");
  std::vector<int> visible;
  if (!variable) {
    visible.resize(physical_device_count());
    std::iota(visible.begin(), visible.end(), 0);
    return visible;
  }
  const std::string list = variable;
  for (size_t start = 0; start < list.size();) {
    const size_t end = std::min(list.find(',', start), list.size());
    const std::string item = list.substr(start, end - start);
    const std::optional<int> physical = item.starts_with("GPU-") ? find_by_uuid(item) : find_by_index(item);
    if (!physical) break;
    if (std::count(visible.begin(), visible.end(), *physical)) return {};
    visible.push_back(*physical);
    start = end + 1;
  }
  return visible;
}

}  // namespace standin
