#pragma once

#include <sys/syscall.h>
#include <unistd.h>

namespace kprof {

// With a table of descriptors of its own, a thread cannot be misled by a job that closes and reuses them.
inline void take_own_descriptors() {
#ifdef SYS_close_range
  constexpr unsigned kUnshare = 1 << 1;
  syscall(SYS_close_range, 0u, ~0u, kUnshare);
#endif
}

}  // namespace kprof
