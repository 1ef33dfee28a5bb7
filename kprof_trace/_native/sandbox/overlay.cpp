#include "overlay.h"

#include <dirent.h>
#include <sys/file.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstring>

#include "settings.h"
#include "untouched.h"

namespace sandbox {
namespace {

constexpr mode_t kPartial = S_ISVTX | S_IRWXU, kWhole = 0755;
constexpr char kPlaceholder[] = "/././.";  // in front of a real file's path, which the system still follows
constexpr size_t kPlaceholderLength = sizeof kPlaceholder - 1;
constexpr char kNowhere[] = "";  // every call fails on this
constexpr int kMostLinks = 40;
constexpr off_t kLargestCopy = off_t{4} << 30;

bool look_at(const char* path, struct stat& status) {
  return syscall(SYS_newfstatat, AT_FDCWD, path, &status, AT_SYMLINK_NOFOLLOW) == 0;
}

bool is_partial(const struct stat& status) { return S_ISDIR(status.st_mode) && (status.st_mode & 01777) == kPartial; }

bool read_link(int folder, const char* path, Path& target) {
  const long length = syscall(SYS_readlinkat, folder, path, target.text, sizeof target.text - 1);
  target.cut(length < 0 ? 0 : length);
  return length > 0;
}

Path& shadow_of(const Path& seen, Path& shadow) { return shadow.cut(0).add(settings().root).add(seen.text); }

class File {
 public:
  File(const char* path, int flags, mode_t mode = 0)
      : number_(syscall(SYS_openat, AT_FDCWD, path, flags | O_CLOEXEC, mode)) {}
  File(const File&) = delete;
  ~File() {
    if (number_ >= 0) close(number_);
  }
  operator int() const { return number_; }

 private:
  const int number_;
};

template <typename Visit>
void for_each_entry(int folder, Visit visit) {
  alignas(dirent64) char entries[2048];
  for (long size; (size = syscall(SYS_getdents64, folder, entries, sizeof entries)) > 0;) {
    for (long at = 0; at < size;) {
      const auto* entry = reinterpret_cast<const dirent64*>(entries + at);
      at += entry->d_reclen;
      if (strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0) visit(entry->d_name);
    }
  }
}

// Makes a folder whole, and with `deeply` all below it. Its shadow exists.
void fill(Path& seen, bool deeply) {
  Path path;
  const File shadow(shadow_of(seen, path).text, O_RDONLY | O_DIRECTORY | O_NOFOLLOW);
  struct stat status;
  if (shadow < 0) return;
  flock(shadow, LOCK_EX);  // another process may be filling it
  if (look_at(path.text, status) && is_partial(status)) {
    for_each_entry(File(seen.length ? seen.text : "/", O_RDONLY | O_DIRECTORY), [&](const char* name) {
      if (!look_at(path.cut(0).add(kPlaceholder).add(seen.text).add("/").add(name).text, status)) return;
      if (S_ISDIR(status.st_mode)) {
        syscall(SYS_mkdirat, int{shadow}, name, kPartial);
        return;
      }
      Path target;
      const bool is_link = S_ISLNK(status.st_mode) && read_link(AT_FDCWD, path.text, target);
      syscall(SYS_symlinkat, is_link ? target.text : path.text, int{shadow}, name);
    });
    fchmod(shadow, kWhole);
  }
  flock(shadow, LOCK_UN);
  if (!deeply) return;
  const size_t length = seen.length;
  for_each_entry(shadow, [&](const char* name) {
    fill(seen.add("/").add(name), true);
    seen.cut(length);
  });
}

void fill_parent(const Path& seen) {
  Path folder, shadow;
  for (const char* slash = seen.text; (slash = strchr(slash + 1, '/'));) {
    folder.cut(0).add(seen.text, slash - seen.text);
    syscall(SYS_mkdirat, AT_FDCWD, shadow_of(folder, shadow).text, kPartial);
  }
  fill(folder, false);
}

// Puts a copy of a real file, or an empty one, in the place of its placeholder.
bool copy_up(const char* real, const Path& shadow, bool with_contents) {
  struct stat status;
  if (!look_at(real, status)) return false;
  if (with_contents && status.st_size > kLargestCopy) {
    dprintf(STDERR_FILENO, "kprof: %s is opened for writing, and is too large for a trial to have a copy\n", real);
    return false;
  }
  char name[32];
  snprintf(name, sizeof name, ".copy%ld", syscall(SYS_gettid));
  Path temporary;
  const File copy(temporary.add(settings().root).add(name).text, O_WRONLY | O_CREAT | O_TRUNC, status.st_mode & 0777);
  if (with_contents) {
    const File original(real, O_RDONLY);
    ssize_t copied;
    while ((copied = sendfile(copy, original, nullptr, 1 << 30)) > 0) {
    }
    if (copied < 0) return false;
  }
  if (look_at(shadow.text, status) && !S_ISLNK(status.st_mode)) return true;  // another process was first
  return syscall(SYS_renameat2, AT_FDCWD, temporary.text, AT_FDCWD, shadow.text, 0) == 0;
}

bool find_folder(int folder, Path& path) {
  char link[32];
  snprintf(link, sizeof link, "/proc/self/fd/%d", folder);
  if (folder == AT_FDCWD ? syscall(SYS_getcwd, path.text, sizeof path.text) < 0 : !read_link(AT_FDCWD, link, path)) {
    return false;
  }
  unshadow(path.text);
  return path.cut(strlen(path.text)).text[0] == '/';
}

}  // namespace

Path& Path::add(const char* more, size_t count) {
  overflowed |= length + count >= sizeof text;
  if (overflowed) return *this;
  memcpy(text + length, more, count);
  return cut(length + count);
}

Path& Path::add(const char* more) { return add(more, strlen(more)); }

Path& Path::cut(size_t count) {
  text[length = count] = '\0';
  return *this;
}

void unshadow(char* path) {
  const size_t length = strlen(settings().root);
  if (!length || !is_within(path, settings().root, length)) return;
  const char* rest = path[length] ? path + length : "/";
  memmove(path, rest, strlen(rest) + 1);
}

Place::Place(int folder, const char* path, Use use, Links links) : result_(path) {
  if (!settings().root[0] || !path || !*path) return;
  const int error = errno;
  writes_ = use != Use::kRead && use != Use::kRun && use != Use::kEnter;
  Path whole;
  if ((*path == '/' || (find_folder(folder, whole) && !whole.add("/").overflowed)) && !whole.add(path).overflowed) {
    locate(whole, use, links);
  } else if (writes_) {
    result_ = kNowhere;
  }
  errno = error;
}

Place::~Place() {
  const int error = errno;
  if (writes_ && found_ != Found::kLeftAlone) Untouched::forget_all();  // the call has been made by now
  errno = error;
}

void Place::locate(const Path& path, Use use, Links links) {
  const Untouched untouched(path.text, links == Links::kFollow);
  if (use == Use::kRead && untouched.is_known()) {
    result_ = actual_.add(path.text).text;
    return;
  }
  Path rest = path;
  found_ = walk(rest, links);
  const bool is_known = !rest.overflowed && !seen_.overflowed && !actual_.overflowed;
  const bool only_looks = use == Use::kRead || (use == Use::kCreate && found_ != Found::kNothing);
  if (use == Use::kRead && is_known && found_ != Found::kLoop && strcmp(actual_.text, path.text) == 0)
    untouched.remember();
  if (found_ == Found::kLoop) {
    result_ = kNowhere;
  } else if (is_known && (use == Use::kRun ? found_ == Found::kOwn : only_looks || prepare(use))) {
    result_ = actual_.add(path.text[path.length - 1] == '/' ? "/" : "").text;
  } else if (writes_) {
    result_ = kNowhere;
  }
}

// Follows an absolute path, name by name. It leaves `seen_` without links, and `actual_` at what is to be read.
Place::Found Place::walk(Path& rest, Links links) {
  Path target;
  struct stat status;
  bool in_shadow = true, is_whole = false;  // of the folder that has been reached
  const auto start_over = [&] {
    in_shadow = true;
    is_whole = look_at(settings().root, status) && !is_partial(status);
    seen_.cut(0);
    actual_.cut(0).add(is_whole ? settings().root : "/");
    return is_whole ? Found::kOwn : Found::kRealFolder;
  };
  Found found = start_over();
  int links_followed = 0;
  for (const char* name = rest.text; *(name += strspn(name, "/"));) {
    const size_t length = strcspn(name, "/"), parent = seen_.length;
    const char* after = name + length;
    const bool is_last = !after[strspn(after, "/")], is_dots = length <= 2 && strspn(name, ".") == length;
    if (is_dots && length == 1) {
      name = after;
      continue;
    }
    if (is_dots) {
      target.cut(0).add(seen_.text, parent ? strrchr(seen_.text, '/') - seen_.text : 0);
    } else {
      seen_.add("/").add(name, length);
      if (is_left_alone(seen_.text) && !strstr(after, "/..")) {
        actual_.cut(0).add(seen_.add(after).text);
        return Found::kLeftAlone;
      }
      bool exists = in_shadow && look_at(shadow_of(seen_, actual_).text, status);
      if (!exists && (!is_whole || is_left_alone(seen_.text))) {
        in_shadow = false;
        exists = look_at(actual_.cut(0).add(seen_.text).text, status);
      }
      if (!exists) {
        actual_.add(is_last ? "" : after);
        return is_last ? Found::kNothing : Found::kNoWay;
      }
      bool is_link = S_ISLNK(status.st_mode) && read_link(AT_FDCWD, actual_.text, target);
      if (is_link && in_shadow && strncmp(target.text, kPlaceholder, kPlaceholderLength) == 0) {
        in_shadow = is_link = false;
        look_at(actual_.cut(0).add(target.text + kPlaceholderLength).text, status);
      }
      if (!is_link || (is_last && links == Links::kKeep)) {
        is_whole = in_shadow && S_ISDIR(status.st_mode) && !is_partial(status);
        if (in_shadow && !is_partial(status)) {
          found = Found::kOwn;
        } else if (S_ISDIR(status.st_mode)) {
          found = Found::kRealFolder;
          actual_.cut(0).add(seen_.text);
        } else {
          found = S_ISREG(status.st_mode) ? Found::kRealFile : Found::kSpecial;
        }
        if (!is_last && !S_ISDIR(status.st_mode)) {
          actual_.add(after);
          return Found::kNoWay;
        }
        name = after;
        continue;
      }
      if (++links_followed > kMostLinks) return Found::kLoop;
      if (target.text[0] != '/') {
        actual_.cut(0).add(seen_.text, parent).add("/").add(target.text);
        target.cut(0).add(actual_.text);
      }
    }
    rest.overflowed |= target.add(after).overflowed;
    name = rest.cut(0).add(target.text).text;
    found = start_over();
  }
  return found;
}

// Makes `actual_` a path in the shadow tree, unless the use can change no real file.
bool Place::prepare(Use use) {
  struct stat status;
  if (use == Use::kEnter) {
    if (found_ == Found::kOwn && look_at(seen_.text, status) && S_ISDIR(status.st_mode)) actual_.cut(0).add(seen_.text);
    return true;
  }
  const bool is_of_entry = use == Use::kEntry || use == Use::kMove;
  if (found_ == Found::kLeftAlone || found_ == Found::kNoWay || (found_ == Found::kSpecial && !is_of_entry))
    return true;
  Path shadow;
  if (shadow_of(seen_, shadow).overflowed) return false;
  fill_parent(seen_);
  if (found_ == Found::kRealFolder || use == Use::kMove) fill(seen_, use == Use::kMove);
  if (found_ == Found::kRealFile && !is_of_entry && !copy_up(actual_.text, shadow, use == Use::kChange)) return false;
  actual_.cut(0).add(shadow.text);
  return true;
}

}  // namespace sandbox
