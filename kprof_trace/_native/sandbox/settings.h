// What the environment says about the sandbox. It is read once, since the job may change its variables.
#pragma once

#include <linux/limits.h>

#include <cstdlib>
#include <cstring>

namespace sandbox {

struct Settings {
  char root[PATH_MAX];  // of the shadow tree, or empty if there is no sandbox
  char left_alone[4 * PATH_MAX];
  bool are_read;
};

// Other libraries may open files before this one's constructor runs.
inline const Settings& settings() {
  static Settings known;
  if (!known.are_read) {
    if (const char* root = getenv("KPROF_SANDBOX")) strncpy(known.root, root, sizeof known.root - 1);
    if (const char* open = getenv("KPROF_SANDBOX_OPEN")) strncpy(known.left_alone, open, sizeof known.left_alone - 1);
    known.are_read = true;
  }
  return known;
}

inline bool is_within(const char* path, const char* folder, size_t length) {
  return strncmp(path, folder, length) == 0 && (path[length] == '/' || !path[length]);
}

// Calls `test` with each path that is left alone and its length, until that returns true.
template <typename Test>
bool any_left_alone(Test test) {
  for (const char* line = settings().left_alone; *(line += strspn(line, "\n"));) {
    const size_t length = strcspn(line, "\n");
    if (test(line, length)) return true;
    line += length;
  }
  return false;
}

inline bool is_left_alone(const char* path) {
  return any_left_alone([path](const char* folder, size_t length) { return is_within(path, folder, length); });
}

}  // namespace sandbox
