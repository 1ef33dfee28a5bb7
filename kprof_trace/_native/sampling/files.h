// Reads the small files of /proc and /sys.
#pragma once

#include <dirent.h>
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <string>
#include <vector>

namespace kprof::sampling {

// A file that cannot be read is empty.
class File {
 public:
  explicit File(const std::string& path) : descriptor_(open(path.c_str(), O_RDONLY | O_CLOEXEC)) {}
  File(const File&) = delete;
  ~File() {
    if (descriptor_ >= 0) close(descriptor_);
  }

  bool read(void* target, size_t size, uintptr_t offset) const {
    return pread(descriptor_, target, size, static_cast<off_t>(offset)) == static_cast<ssize_t>(size);
  }

  // Returns the file's first bytes as they are now.
  std::string text(size_t most = 512) const {
    std::string text(most, '\0');
    text.resize(std::max<ssize_t>(pread(descriptor_, text.data(), most, 0), 0));
    return text;
  }

 private:
  const int descriptor_;
};

// Returns the integers that a text begins with.
inline std::vector<int64_t> integers_in(const char* text) {
  std::vector<int64_t> found;
  for (char* end;; text = end) {
    const int64_t number = std::strtoll(text, &end, 10);
    if (end == text) return found;
    found.push_back(number);
  }
}

inline std::vector<pid_t> threads_of(pid_t process) {
  std::vector<pid_t> found;
  if (DIR* folder = opendir(("/proc/" + std::to_string(process) + "/task").c_str())) {
    while (const dirent* entry = readdir(folder)) {
      if (const pid_t thread = std::atoi(entry->d_name)) found.push_back(thread);
    }
    closedir(folder);
  }
  return found;
}

inline std::string thread_file(pid_t thread, const char* name) {
  return "/proc/self/task/" + std::to_string(thread) + '/' + name;
}

}  // namespace kprof::sampling
