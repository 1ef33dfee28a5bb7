// Has the kernel refuse any write that gets past the C library, as those of programs in Go do.
//
// The interface is that of Linux's Documentation/userspace-api/landlock.rst. Older systems have no header for it.
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdint>

#include "overlay.h"
#include "settings.h"

namespace sandbox {
namespace {

constexpr long kCreateRuleset = 444, kAddRule = 445, kRestrictSelf = 446;
constexpr int kAskForVersion = 1, kPathBeneath = 1;
constexpr uint64_t kWriteFile = 1 << 1, kRemoveFolder = 1 << 4, kRemoveFile = 1 << 5, kMakeFolder = 1 << 7,
                   kMakeFile = 1 << 8, kMakeLink = 1 << 12, kReparent = 1 << 13, kTruncate = 1 << 14;

struct __attribute__((packed)) Rule {
  uint64_t allowed;
  int32_t folder;
};

// Children inherit the restriction, so only the first process is asked to make it.
__attribute__((constructor)) void restrict_writes() {
  if (!getenv("KPROF_SANDBOX_ENFORCE")) return;
  unsetenv("KPROF_SANDBOX_ENFORCE");
  const long version = syscall(kCreateRuleset, nullptr, 0, kAskForVersion);
  if (version < 2) return;  // the first version forbids all moves between folders
  uint64_t writes = kWriteFile | kRemoveFolder | kRemoveFile | kMakeFolder | kMakeFile | kMakeLink | kReparent;
  if (version >= 3) writes |= kTruncate;
  const int rules = syscall(kCreateRuleset, &writes, sizeof writes, 0);
  any_left_alone([&](const char* folder, size_t length) {
    const Rule rule{writes, static_cast<int>(syscall(SYS_openat, AT_FDCWD, Path().add(folder, length).text, O_PATH))};
    syscall(kAddRule, rules, kPathBeneath, &rule, 0);
    close(rule.folder);
    return false;
  });
  prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
  syscall(kRestrictSelf, rules, 0);
  close(rules);
}

}  // namespace
}  // namespace sandbox
