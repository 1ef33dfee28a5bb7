#pragma once

#include <time.h>

#include <cstdint>

namespace kprof {

// Kineto reads the processor's tick counter. The raw clock runs in step with that, while the
// ordinary monotonic clock is slewed, which would let ranges slip against their operators.
inline int64_t raw_clock_ns() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC_RAW, &time);
  return time.tv_sec * int64_t{1'000'000'000} + time.tv_nsec;
}

}  // namespace kprof
