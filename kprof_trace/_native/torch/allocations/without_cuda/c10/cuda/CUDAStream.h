// Stands in for torch's header of this name. That needs the CUDA toolkit's headers, which its wheels do not bring.
//
// CUDACachingAllocator.h only has to compile: nothing that takes or returns one of these types is ever called.
#pragma once

#include <c10/core/DeviceGuard.h>
#include <c10/core/Stream.h>

using cudaStream_t = struct CUstream_st*;
enum cudaError_t : int {};
enum cudaMemcpyKind : int {};

#define C10_CUDA_CHECK(call) static_cast<void>(0)

namespace c10::cuda {

struct CUDAStream {
  explicit CUDAStream(Stream) {}
};

}  // namespace c10::cuda
