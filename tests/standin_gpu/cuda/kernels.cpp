#include "cuda/kernels.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <unordered_map>

#include "core/a100.h"
#include "core/call.h"
#include "cuda/streams.h"

namespace standin {
namespace {

constexpr Time kShortestKernel = 2'000;
constexpr Time kShortestLibraryKernel = 4'000;
constexpr double kBytesPerThread = 48;  // what an elementwise kernel moves: three vectors of 16 bytes
constexpr unsigned kLibraryBlockThreads = 128;
constexpr double kLibraryTileSide = 256;  // it only makes the grid grow with the problem
constexpr int kArchitecture = 10 * a100::kMajorVersion + a100::kMinorVersion;

// What stands between <<< and >>>.
struct Configuration {
  dim3 grid;
  dim3 block;
  size_t shared_bytes;
  CUstream stream;
};

// It is a stack because the code that computes a launch's arguments may itself launch.
std::vector<Configuration>& pushed_configurations() {
  thread_local auto& stack = *new std::vector<Configuration>;
  return stack;
}

// In the runtime, a kernel's handle is the address of the host's stub for it.
auto& kernel_names = *new std::unordered_map<const void*, const char*>;

const char* name_of_stub(const void* stub) {
  const auto found = kernel_names.find(stub);
  require(found != kernel_names.end(), cudaErrorInvalidDeviceFunction);
  return found->second;
}

const char* name_of_function(CUfunction function) { return reinterpret_cast<const char*>(function); }
CUmodule new_module() { return reinterpret_cast<CUmodule>(new char); }
void unload(CUmodule module) { delete reinterpret_cast<char*>(module); }

double volume(dim3 size) { return static_cast<double>(size.x) * size.y * size.z; }

Time kernel_duration(const char* name, const Configuration& configuration, void** arguments) {
  const bool is_sleep = arguments && std::strstr(name, "spin_kernel");  // torch.cuda._sleep, which counts cycles
  if (is_sleep) return kShortestKernel + *static_cast<const int64_t*>(arguments[0]) / a100::kCyclesPerNs;
  const double threads = volume(configuration.grid) * volume(configuration.block);
  return kShortestKernel + threads * kBytesPerThread / a100::kDeviceBytesPerNs;
}

void launch(const char* name, const Configuration& configuration, void** arguments) {
  const auto& [grid, block, shared_bytes, handle] = configuration;
  require(volume(grid) > 0 && volume(block) > 0 && volume(block) <= a100::kMaxThreadsPerBlock,
          cudaErrorInvalidConfiguration);
  Stream& stream = stream_of(handle);
  require(stream.device == current_context().device, cudaErrorInvalidResourceHandle);
  const Time duration = kernel_duration(name, configuration, arguments);
  submit(stream, {.duration = duration, .name = name, .grid = grid, .block = block, .shared_bytes = shared_bytes});
}

int blocks_per_multiprocessor(int threads, size_t shared_bytes) {
  const int by_threads = a100::kMaxThreadsPerMultiprocessor / std::max(threads, 1);
  const int by_memory = a100::kSharedBytesPerMultiprocessor / (shared_bytes + a100::kReservedSharedBytesPerBlock);
  return std::min({a100::kMaxBlocksPerMultiprocessor, by_threads, by_memory});
}

// All kernels have the same attributes.
cudaFuncAttributes function_attributes() {
  cudaFuncAttributes attributes{};
  attributes.maxThreadsPerBlock = a100::kMaxThreadsPerBlock;
  attributes.numRegs = kRegistersPerThread;
  attributes.ptxVersion = kArchitecture;
  attributes.binaryVersion = kArchitecture;
  attributes.maxDynamicSharedSizeBytes = a100::kMaxSharedBytesPerBlock;
  return attributes;
}

int function_attribute(CUfunction_attribute which) {
  const cudaFuncAttributes attributes = function_attributes();
  switch (which) {
    case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: return attributes.maxThreadsPerBlock;
    case CU_FUNC_ATTRIBUTE_NUM_REGS: return attributes.numRegs;
    case CU_FUNC_ATTRIBUTE_PTX_VERSION: return attributes.ptxVersion;
    case CU_FUNC_ATTRIBUTE_BINARY_VERSION: return attributes.binaryVersion;
    case CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES: return attributes.maxDynamicSharedSizeBytes;
    default: return 0;
  }
}

}  // namespace

CUfunction function_named(const char* name) { return reinterpret_cast<CUfunction>(const_cast<char*>(interned(name))); }

cudaError_t launch_for_library(const LibraryKernel& kernel, cudaStream_t stream) {
  const Time busy = std::max(kernel.flops / kernel.flops_per_ns, kernel.bytes / a100::kDeviceBytesPerNs);
  const unsigned blocks = std::clamp<double>(std::sqrt(kernel.flops) / kLibraryTileSide, 1, a100::kMaxGridHeight);
  const auto body = [&] {
    submit(stream_of(stream), {.duration = kShortestLibraryKernel + busy,
                               .name = interned(kernel.name),
                               .grid = blocks,
                               .block = kLibraryBlockThreads});
  };
  return runtime_call(CUPTI_RUNTIME_TRACE_CBID_cudaLaunchKernel_v7000, Needs::kContext, body, "cudaLaunchKernel");
}

extern "C" {

// The code that nvcc generates makes these calls. CUPTI does not see them.

void** __cudaRegisterFatBinary(void* /*binary*/) { return new void*; }
void __cudaRegisterFatBinaryEnd(void** /*binary*/) {}
void __cudaUnregisterFatBinary(void** /*binary*/) {}
void __cudaRegisterVar(void** /*binary*/, char*, char*, const char* /*name*/, int, size_t, int, int) {}
char __cudaInitModule(void** /*binary*/) { return true; }

void __cudaRegisterFunction(void** /*binary*/, const char* stub, char*, const char* name, int, uint3*, uint3*, dim3*,
                            dim3*, int*) {
  std::lock_guard hold(state_lock());
  kernel_names[stub] = name;
}

cudaError_t __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, CUstream stream) {
  pushed_configurations().push_back({grid, block, shared_bytes, stream});
  return cudaSuccess;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, CUstream* stream) {
  const Configuration& last = pushed_configurations().back();
  *grid = last.grid;
  *block = last.block;
  *shared_bytes = last.shared_bytes;
  *stream = last.stream;
  pushed_configurations().pop_back();
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** out, const void* stub) {
  *out = stub;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* stub, dim3 grid, dim3 block, void** arguments, size_t shared_bytes,
                               CUstream stream) {
  return cudaLaunchKernel(stub, grid, block, arguments, shared_bytes, stream);
}

// The runtime launches the kernels that nvcc compiled.

cudaError_t cudaLaunchKernel(const void* stub, dim3 grid, dim3 block, void** arguments, size_t shared_bytes,
                             cudaStream_t stream) {
  return runtime_call(CUPTI_RUNTIME_TRACE_CBID_cudaLaunchKernel_v7000, Needs::kContext,
                      [&] { launch(name_of_stub(stub), {grid, block, shared_bytes, stream}, arguments); });
}

cudaError_t cudaLaunchCooperativeKernel(const void* stub, dim3 grid, dim3 block, void** arguments, size_t shared_bytes,
                                        cudaStream_t stream) {
  return runtime_call(CUPTI_RUNTIME_TRACE_CBID_cudaLaunchCooperativeKernel_v9000, Needs::kContext,
                      [&] { launch(name_of_stub(stub), {grid, block, shared_bytes, stream}, arguments); });
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* stub, void** arguments) {
  const Configuration configuration{config->gridDim, config->blockDim, config->dynamicSmemBytes, config->stream};
  return runtime_call(CUPTI_RUNTIME_TRACE_CBID_cudaLaunchKernelExC_v11060, Needs::kContext,
                      [&] { launch(name_of_stub(stub), configuration, arguments); });
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* out, const void* /*stub*/) {
  return runtime_call(CUPTI_RUNTIME_TRACE_CBID_cudaFuncGetAttributes_v3020, Needs::kContext,
                      [&] { *out = function_attributes(); });
}

cudaError_t cudaFuncSetAttribute(const void* /*stub*/, cudaFuncAttribute, int /*value*/) {
  return runtime_call(CUPTI_RUNTIME_TRACE_CBID_cudaFuncSetAttribute_v9000, Needs::kContext, [] {});
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* out, const void* /*stub*/, int threads,
                                                                   size_t shared_bytes, unsigned /*flags*/) {
  return runtime_call(CUPTI_RUNTIME_TRACE_CBID_cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags_v7000,
                      Needs::kContext, [&] { *out = blocks_per_multiprocessor(threads, shared_bytes); });
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* out, const void* stub, int threads,
                                                          size_t shared_bytes) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(out, stub, threads, shared_bytes, cudaOccupancyDefault);
}

// The driver launches the kernels that Triton and NVRTC compile.

CUresult cuModuleLoad(CUmodule* out, const char* /*path*/) {
  return driver_call(CUPTI_DRIVER_TRACE_CBID_cuModuleLoad, Needs::kContext, [&] { *out = new_module(); });
}

CUresult cuModuleLoadData(CUmodule* out, const void* /*image*/) {
  return driver_call(CUPTI_DRIVER_TRACE_CBID_cuModuleLoadData, Needs::kContext, [&] { *out = new_module(); });
}

CUresult cuModuleUnload(CUmodule module) {
  return driver_call(CUPTI_DRIVER_TRACE_CBID_cuModuleUnload, Needs::kDriver, [&] { unload(module); });
}

CUresult cuModuleGetFunction(CUfunction* out, CUmodule, const char* name) {
  return driver_call(CUPTI_DRIVER_TRACE_CBID_cuModuleGetFunction, Needs::kContext,
                     [&] { *out = function_named(name); });
}

CUresult cuFuncGetAttribute(int* out, CUfunction_attribute which, CUfunction) {
  return driver_call(CUPTI_DRIVER_TRACE_CBID_cuFuncGetAttribute, Needs::kDriver,
                     [&] { *out = function_attribute(which); });
}

CUresult cuFuncGetName(const char** out, CUfunction function) {
  return driver_call(CUPTI_DRIVER_TRACE_CBID_cuFuncGetName, Needs::kDriver, [&] { *out = name_of_function(function); });
}

CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int /*value*/) {
  return driver_call(CUPTI_DRIVER_TRACE_CBID_cuFuncSetAttribute, Needs::kDriver, [] {});
}

CUresult cuFuncSetCacheConfig(CUfunction, CUfunc_cache) {
  return driver_call(CUPTI_DRIVER_TRACE_CBID_cuFuncSetCacheConfig, Needs::kDriver, [] {});
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream stream, void** arguments,
                        void** /*extra*/) {
  const Configuration configuration{{grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes, stream};
  return driver_call(CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel, Needs::kContext,
                     [&] { launch(name_of_function(function), configuration, arguments); });
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments, void** /*extra*/) {
  const dim3 grid(config->gridDimX, config->gridDimY, config->gridDimZ);
  const dim3 block(config->blockDimX, config->blockDimY, config->blockDimZ);
  return driver_call(CUPTI_DRIVER_TRACE_CBID_cuLaunchKernelEx, Needs::kContext, [&] {
    launch(name_of_function(function), {grid, block, config->sharedMemBytes, config->hStream}, arguments);
  });
}

}  // extern "C"
}  // namespace standin
