// Keeps a trial's writes away from the user's files. This library is preloaded into each of the trial's processes.
//
// A trial must see the user's files, see its own changes to them, and change nothing. Mounting an overlay would do
// that, but containers and clusters seldom allow it. So the C library's functions are redirected to a shadow tree, in
// the folder that KPROF_SANDBOX names, where /a/b stands for the real /a/b. A folder in that tree is of two sorts:
//
// - A partial one only leads to changes further down. Whatever it lacks is looked up in the real folder.
// - A whole one replaces the real folder. It is filled when the job first changes something in it: with a placeholder
//   for each real file, which is a marked link to it, and with a partial folder for each real folder. Listing, deleting
//   and renaming then need no bookkeeping, and a file is copied only when it is opened for writing.
//
// KPROF_SANDBOX_OPEN lists the paths that are left alone, such as devices and caches, one on each line.
//
// The job may bring its own C++ runtime and allocator, so this uses neither, and makes its own system calls directly.
#pragma once

#include <fcntl.h>
#include <linux/limits.h>

#include <cstddef>

namespace sandbox {

struct Path {
  char text[PATH_MAX];
  size_t length = 0;
  bool overflowed = false;

  Path() { text[0] = '\0'; }
  Path& add(const char* more, size_t count);
  Path& add(const char* more);
  Path& cut(size_t count);
};

enum class Use {
  kRead,
  kRun,      // a script is told its own path, so that stays as it is unless the job has written it
  kEnter,    // as the working folder, which is the real one if there is one, since not every call is redirected
  kChange,   // its contents or attributes
  kReplace,  // its contents, which need no copy
  kCreate,   // which fails if it exists
  kEntry,    // its entry in its folder, which is replaced or removed
  kMove,     // its entry, and all that is below it
};
enum class Links { kFollow, kKeep };

// Where a path of the job's really leads, made ready for one use.
class Place {
 public:
  Place(int folder, const char* path, Use use, Links links = Links::kFollow);
  Place(const char* path, Use use, Links links = Links::kFollow) : Place(AT_FDCWD, path, use, links) {}
  Place(const Place&) = delete;
  ~Place();

  operator const char*() const { return result_; }

 private:
  enum class Found { kLeftAlone, kNoWay, kLoop, kNothing, kOwn, kRealFile, kRealFolder, kSpecial };

  void locate(const Path& path, Use use, Links links);
  Found walk(Path& rest, Links links);
  bool prepare(Use use);

  Path seen_, actual_;
  Found found_ = Found::kLeftAlone;
  bool writes_ = false;
  const char* result_;
};

// Turns a path in the shadow tree into the one that it stands for.
void unshadow(char* path);

}  // namespace sandbox
