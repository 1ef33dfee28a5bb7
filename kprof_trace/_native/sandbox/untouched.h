// Remembers the paths that lead to the user's own files, so that looking at one again costs no system call.
//
// Following a path through the shadow tree takes about ten. That would distort a job that looks at files all the time,
// as Python does for each frame of a traceback. Any change by any process of the trial makes all forget.
#pragma once

#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>

#include "overlay.h"
#include "settings.h"

namespace sandbox {

class Untouched {
 public:
  // Make this before following the path, so that a change in the meantime counts.
  Untouched(const char* path, bool follows_links) {
    const std::atomic<uint64_t>* count = changes();
    if (!count) return;
    key_ = (2 * count->load() + follows_links + 1) * 0x9E3779B97F4A7C15;
    for (; *path; ++path) key_ = (key_ ^ static_cast<unsigned char>(*path)) * 0x100000001B3;  // FNV-1a
  }

  bool is_known() const { return key_ && slot().load(std::memory_order_relaxed) == key_; }
  void remember() const { slot().store(key_, std::memory_order_relaxed); }

  static void forget_all() {
    if (std::atomic<uint64_t>* count = changes()) ++*count;
  }

 private:
  std::atomic<uint64_t>& slot() const {
    static std::atomic<uint64_t> slots[1 << 12];
    return slots[key_ >> 52];
  }

  // It is in a file beside the shadow tree, which all the processes map.
  static std::atomic<uint64_t>* changes() {
    static std::atomic<void*> mapped;
    if (!mapped) {
      const Path path = Path().add(settings().root).add(".changes");
      const int file = syscall(SYS_openat, AT_FDCWD, path.text, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
      const bool has_room = ftruncate(file, sizeof(uint64_t)) == 0;
      mapped = has_room ? mmap(nullptr, sizeof(uint64_t), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0) : MAP_FAILED;
      close(file);
    }
    return mapped == MAP_FAILED ? nullptr : static_cast<std::atomic<uint64_t>*>(mapped.load());
  }

  uint64_t key_ = 0;
};

}  // namespace sandbox
