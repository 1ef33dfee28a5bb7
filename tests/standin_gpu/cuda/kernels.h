// Kernels have their real names and launch shapes, and a guessed duration. They compute nothing.
#pragma once

#include <cuda.h>
#include <driver_types.h>

#include <string>

namespace standin {

// In the driver, a kernel's handle is its interned name. A module holds nothing, so it has a kernel of any name.
CUfunction function_named(const char* name);

// A kernel of cuBLAS or cuDNN. It takes as long as its arithmetic or its memory traffic, whichever is slower.
struct LibraryKernel {
  std::string name;
  double flops;
  double flops_per_ns;
  double bytes;
};

// Those libraries launch through a runtime of their own, which CUPTI sees as it does the job's. This takes the lock.
cudaError_t launch_for_library(const LibraryKernel& kernel, cudaStream_t stream);

}  // namespace standin
