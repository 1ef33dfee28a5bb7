// Reads this process's Python stacks without the GIL, so that it neither waits for the job nor holds it up.
//
// Every read goes through /proc/self/mem, and so fails where a pointer that has gone stale would crash.
#pragma once

#include <optional>
#include <unordered_map>

#include "sampling/files.h"

namespace kprof::sampling {

struct PythonThread {
  uintptr_t state;  // its PyThreadState
  pid_t id;
};

// Returns a hash of the calling thread's innermost line outside the libraries, or 0 if it has none. If `text` is not
// null, the line is written there. A thread's own frames hold still, so this reads them directly, with no GIL.
uint64_t own_line(char* text, size_t room);

// Takes the folders of the libraries, besides Python's own. Only the first call counts.
void set_libraries(std::vector<std::string> folders);

class StackReader {
 public:
  std::vector<PythonThread> threads();

  // Returns a line for each frame, as "path(line): function" with the innermost first. Returns nothing if the thread
  // has gone, or changed its frames while they were being read.
  std::optional<std::string> stack_of(PythonThread thread);

 private:
  static constexpr size_t kPage = 4096;

  struct Code {
    uint64_t identity;  // tells it from an earlier object at its address
    std::string path, function, line_table;
    int first_line;
    intptr_t bytes;  // of its instructions
    bool is_plumbing;
    std::unordered_map<intptr_t, std::string> frames = {};  // by the offset of an instruction
  };

  template <class T>
  bool read(const void* address, T& target);
  bool read_frame(uintptr_t address, void* target, size_t size);
  std::optional<std::string> read_text(const void* address);
  Code* code_at(uintptr_t address);

  File memory_{"/proc/self/mem"};
  std::unordered_map<uintptr_t, Code> codes_;
  // A thread's frames lie side by side, so one read takes many of them at one moment.
  uintptr_t page_address_ = 0;
  char page_[kPage];
};

}  // namespace kprof::sampling
