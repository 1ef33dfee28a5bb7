// The machine's physical GPUs, and which of them CUDA_VISIBLE_DEVICES shows. Nothing here needs the lock.
//
// A physical index is what nvidia-smi and NVML count by. Everywhere else, a `device` is CUDA's ordinal.
#pragma once

#include <cuda.h>

#include <string>
#include <vector>

namespace standin {

constexpr int kMaxDevices = 8;

int physical_device_count();
CUuuid uuid_of(int physical);
std::string uuid_text_of(int physical);  // as nvidia-smi prints it
int pci_bus_of(int physical);

// The SM clock, which a job may lower as it runs. It is the same for every GPU.
int clock_mhz();

// Returns the physical index of each ordinal, from the variable as it is now.
std::vector<int> read_visible_devices();

}  // namespace standin
