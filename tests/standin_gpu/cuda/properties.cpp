// What a device says of itself.
#include <cstdio>
#include <cstring>

#include "core/a100.h"
#include "core/call.h"
#include "core/contexts.h"
#include "core/machine.h"

namespace standin {
namespace {

cudaDeviceProp properties_of(int device) {
  cudaDeviceProp properties{};
  std::strcpy(properties.name, a100::kName);
  properties.uuid = uuid_of(physical_index(device));
  properties.pciBusID = pci_bus_of(physical_index(device));
  properties.major = a100::kMajorVersion;
  properties.minor = a100::kMinorVersion;
  properties.multiProcessorCount = a100::kMultiprocessors;
  properties.warpSize = 32;
  properties.asyncEngineCount = 3;

  properties.totalGlobalMem = a100::kMemoryBytes;
  properties.totalConstMem = 64 << 10;
  properties.l2CacheSize = 40 << 20;
  properties.memoryBusWidth = 5120;
  properties.memPitch = INT32_MAX;
  properties.textureAlignment = 512;
  properties.texturePitchAlignment = 32;

  properties.sharedMemPerBlock = 48 << 10;
  properties.sharedMemPerBlockOptin = a100::kMaxSharedBytesPerBlock;
  properties.sharedMemPerMultiprocessor = a100::kSharedBytesPerMultiprocessor;
  properties.reservedSharedMemPerBlock = a100::kReservedSharedBytesPerBlock;
  properties.regsPerBlock = 64 << 10;
  properties.regsPerMultiprocessor = 64 << 10;

  properties.maxThreadsPerBlock = a100::kMaxThreadsPerBlock;
  properties.maxThreadsPerMultiProcessor = a100::kMaxThreadsPerMultiprocessor;
  properties.maxBlocksPerMultiProcessor = a100::kMaxBlocksPerMultiprocessor;
  properties.maxThreadsDim[0] = a100::kMaxThreadsPerBlock;
  properties.maxThreadsDim[1] = a100::kMaxThreadsPerBlock;
  properties.maxThreadsDim[2] = 64;
  properties.maxGridSize[0] = INT32_MAX;
  properties.maxGridSize[1] = a100::kMaxGridHeight;
  properties.maxGridSize[2] = a100::kMaxGridHeight;

  properties.concurrentKernels = true;
  properties.unifiedAddressing = true;
  properties.canMapHostMemory = true;
  properties.cooperativeLaunch = true;
  properties.streamPrioritiesSupported = true;
  return properties;
}

// The driver's attributes have the same numbers as the runtime's, and a few more.
int device_attribute(int which, int device) {
  const cudaDeviceProp properties = properties_of(device);
  switch (which) {
    case cudaDevAttrMaxThreadsPerBlock: return properties.maxThreadsPerBlock;
    case cudaDevAttrMaxBlockDimX: return properties.maxThreadsDim[0];
    case cudaDevAttrMaxBlockDimY: return properties.maxThreadsDim[1];
    case cudaDevAttrMaxBlockDimZ: return properties.maxThreadsDim[2];
    case cudaDevAttrMaxGridDimX: return properties.maxGridSize[0];
    case cudaDevAttrMaxGridDimY: return properties.maxGridSize[1];
    case cudaDevAttrMaxGridDimZ: return properties.maxGridSize[2];
    case cudaDevAttrMaxSharedMemoryPerBlock: return properties.sharedMemPerBlock;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return properties.sharedMemPerBlockOptin;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return properties.sharedMemPerMultiprocessor;
    case cudaDevAttrReservedSharedMemoryPerBlock: return properties.reservedSharedMemPerBlock;
    case cudaDevAttrMaxRegistersPerBlock: return properties.regsPerBlock;
    case cudaDevAttrMaxRegistersPerMultiprocessor: return properties.regsPerMultiprocessor;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return properties.maxThreadsPerMultiProcessor;
    case cudaDevAttrMaxBlocksPerMultiprocessor: return properties.maxBlocksPerMultiProcessor;
    case cudaDevAttrWarpSize: return properties.warpSize;
    case cudaDevAttrMultiProcessorCount: return properties.multiProcessorCount;
    case cudaDevAttrComputeCapabilityMajor: return properties.major;
    case cudaDevAttrComputeCapabilityMinor: return properties.minor;
    case cudaDevAttrGlobalMemoryBusWidth: return properties.memoryBusWidth;
    case cudaDevAttrL2CacheSize: return properties.l2CacheSize;
    case cudaDevAttrPciDomainId: return properties.pciDomainID;
    case cudaDevAttrPciBusId: return properties.pciBusID;
    case cudaDevAttrPciDeviceId: return properties.pciDeviceID;
    case cudaDevAttrCooperativeLaunch: return properties.cooperativeLaunch;
    case cudaDevAttrUnifiedAddressing: return properties.unifiedAddressing;
    case cudaDevAttrClockRate: return a100::kClockKhz;
    case cudaDevAttrMemoryClockRate: return a100::kMemoryClockKhz;
    case cudaDevAttrComputeMode: return cudaComputeModeDefault;
    case cudaDevAttrMemoryPoolsSupported:
    case cudaDevAttrClusterLaunch:
    case CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED: return false;
  }
  unimplemented(("device attribute " + std::to_string(which)).c_str());
}

void write_pci_address(char* out, int size, int device) {
  const cudaDeviceProp properties = properties_of(device);
  std::snprintf(out, size, "%04X:%02X:%02X.0", properties.pciDomainID, properties.pciBusID, properties.pciDeviceID);
}

}  // namespace

extern "C" {

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* out, int device) {
  return runtime_call(CUPTI_RUNTIME_TRACE_CBID_cudaGetDeviceProperties_v12000, Needs::kDriver,
                      [&] { *out = properties_of(device); });
}

cudaError_t cudaDeviceGetAttribute(int* out, cudaDeviceAttr which, int device) {
  return runtime_call(CUPTI_RUNTIME_TRACE_CBID_cudaDeviceGetAttribute_v5000, Needs::kDriver,
                      [&] { *out = device_attribute(which, device); });
}

cudaError_t cudaDeviceGetPCIBusId(char* out, int size, int device) {
  return runtime_call(CUPTI_RUNTIME_TRACE_CBID_cudaDeviceGetPCIBusId_v4010, Needs::kDriver,
                      [&] { write_pci_address(out, size, device); });
}

CUresult cuDeviceGetName(char* out, int size, CUdevice device) {
  return driver_call(CUPTI_DRIVER_TRACE_CBID_cuDeviceGetName, Needs::kDriver,
                     [&] { std::snprintf(out, size, "%s", properties_of(device).name); });
}

CUresult cuDeviceTotalMem(size_t* out, CUdevice device) {
  return driver_call(CUPTI_DRIVER_TRACE_CBID_cuDeviceTotalMem_v2, Needs::kDriver,
                     [&] { *out = properties_of(device).totalGlobalMem; });
}

CUresult cuDeviceGetUuid(CUuuid* out, CUdevice device) {
  return driver_call(CUPTI_DRIVER_TRACE_CBID_cuDeviceGetUuid_v2, Needs::kDriver,
                     [&] { *out = properties_of(device).uuid; });
}

CUresult cuDeviceGetAttribute(int* out, CUdevice_attribute which, CUdevice device) {
  return driver_call(CUPTI_DRIVER_TRACE_CBID_cuDeviceGetAttribute, Needs::kDriver,
                     [&] { *out = device_attribute(which, device); });
}

CUresult cuDeviceGetPCIBusId(char* out, int size, CUdevice device) {
  return driver_call(CUPTI_DRIVER_TRACE_CBID_cuDeviceGetPCIBusId, Needs::kDriver,
                     [&] { write_pci_address(out, size, device); });
}

}  // extern "C"
}  // namespace standin
