// A stand-in libcuda.so.1 with two GPUs, of which only the second has a context.
// Its clock starts at zero and runs 50 ppm fast. An event takes its time when it is recorded, plus
// its stream's backlog.
#include <time.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <map>
#include <string>

namespace {

constexpr int kInvalidValue = 1, kNotReady = 600;
void* const kContext = reinterpret_cast<void*>(0xc0);

struct Event {
  int64_t host_ns = 0;
};

std::map<std::string, long> counts;
std::map<uintptr_t, int64_t> backlog_ns;
uintptr_t captured_stream = UINTPTR_MAX;
int capture_mode = 0;
int64_t shared_queue_free_at = 0;  // as under CUDA_DEVICE_MAX_CONNECTIONS=1
double clock_rate = 1 + 50e-6;

int64_t now() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * int64_t{1'000'000'000} + time.tv_nsec;
}

int count(const char* what, long amount = 1) {
  counts[what] += amount;
  return 0;
}

template <class T, class Value>
int give(T* out, Value value) {
  *out = static_cast<T>(value);
  return 0;
}

int unsafe_during_capture() { return count("spoiled captures", captured_stream != UINTPTR_MAX && capture_mode != 2); }

template <class Function>
void* address(Function function) {
  return reinterpret_cast<void*>(+function);
}

const std::map<std::string, void*> kFunctions = {
    {"cuInit", address([](unsigned) { return count("inits"); })},
    {"cuDriverGetVersion", address([](int* version) { return give(version, 13000); })},
    {"cuDeviceGetCount", address([](int* devices) { return give(devices, 2); })},
    {"cuDeviceGet", address([](int* device, int ordinal) { return give(device, ordinal); })},
    {"cuDeviceGetName", address([](char* name, int size, int) {
       std::memset(name, 'x', size);
       std::strcpy(name, "Stand-in GPU");
       return 0;
     })},
    {"cuDeviceGetUuid", address([](char* uuid, int device) {
       std::memset(uuid, 0x10 * device, 16);
       return 0;
     })},
    {"cuDeviceGetAttribute", address([](int* value, int attribute, int) {
       const std::map<int, int> values = {{16, 132}, {36, 2'619'000}, {37, 5120}};
       return values.count(attribute) ? give(value, values.at(attribute)) : kInvalidValue;
     })},
    {"cuDevicePrimaryCtxGetState", address([](int device, unsigned* flags, int* active) { return give(flags, 0) + give(active, device == 1); })},
    {"cuDevicePrimaryCtxRetain", address([](void** context, int device) { return count("contexts made", device != 1) + give(context, kContext); })},
    {"cuDevicePrimaryCtxRelease", address([](int) { return 0; })},
    {"cuCtxPushCurrent", address([](void*) { return count("contexts pushed"); })},
    {"cuCtxPopCurrent", address([](void** context) { return count("contexts pushed", -1) + give(context, kContext); })},
    {"cuCtxGetDevice", address([](int* device) { return give(device, 1); })},
    {"cuThreadExchangeStreamCaptureMode", address([](int* mode) {
       std::swap(*mode, capture_mode);
       return 0;
     })},
    {"cuStreamGetCtx", address([](void*, void** context) { return give(context, kContext); })},
    {"cuStreamCreate", address([](uintptr_t* stream, unsigned) { return count("streams") + give(stream, 0x5000); })},
    {"cuStreamDestroy", address([](void*) { return count("streams", -1); })},
    {"cuStreamIsCapturing", address([](uintptr_t stream, int* status) { return give(status, stream == captured_stream); })},
    {"cuEventCreate", address([](Event** event, unsigned) { return count("events") + count("events made") + give(event, new Event); })},
    {"cuEventDestroy", address([](Event* event) {
       delete event;
       return count("events", -1);
     })},
    {"cuEventRecord", address([](Event* event, uintptr_t stream) {
       event->host_ns = std::max(now() + backlog_ns[stream], shared_queue_free_at);
       return count("spoiled captures", stream == captured_stream);
     })},
    {"cuEventQuery", address([](Event* event) { return unsafe_during_capture() + (event->host_ns > now()) * kNotReady; })},
    {"cuEventSynchronize", address([](Event* event) { return unsafe_during_capture() + count("waits for the job", event->host_ns > now()); })},
    {"cuEventElapsedTime", address([](float* milliseconds, Event* start, Event* end) {
       if (std::max(start->host_ns, end->host_ns) > now()) return kNotReady;
       return give(milliseconds, static_cast<double>(end->host_ns - start->host_ns) * clock_rate / 1e6);
     })},
};

}  // namespace

extern "C" {

int cuGetProcAddress_v2(const char* name, void** function, int, uint64_t, int* status) {
  const auto found = kFunctions.find(name);
  *function = found == kFunctions.end() ? nullptr : found->second;
  if (status) *status = !*function;
  return 0;
}

long fake_count(const char* what) { return counts[what]; }
void fake_backlog(uintptr_t stream, int64_t nanoseconds) { backlog_ns[stream] = nanoseconds; }
void fake_fill_shared_queue(int64_t nanoseconds) { shared_queue_free_at = now() + nanoseconds; }
void fake_capture(uintptr_t stream) { captured_stream = stream; }
}
