// The C library's functions that take a path. Each passes the path's place in the sandbox on to the original.
#undef _FORTIFY_SOURCE  // it would define some of them inline

#include <dirent.h>
#include <dlfcn.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/types.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <cstdarg>
#include <cstdio>
#include <cstring>

#include "overlay.h"

// Exports a function under one of the C library's names, without repeating its header's declaration.
#define EXPORT(Result, name, parameters)                                                           \
  extern "C" __attribute__((visibility("default"))) Result kprof_##name parameters __asm__(#name); \
  Result kprof_##name parameters

#define ORIGINAL(name)                                       \
  [] {                                                       \
    static void* found;                                      \
    if (!found) found = dlsym(RTLD_NEXT, #name);             \
    return reinterpret_cast<decltype(&kprof_##name)>(found); \
  }()

#define REDIRECT(Result, name, parameters, arguments) \
  EXPORT(Result, name, parameters) { return ORIGINAL(name) arguments; }

// Most have a second name, for 64-bit offsets.
#define REDIRECT_BOTH(Result, name, parameters, arguments) \
  REDIRECT(Result, name, parameters, arguments)            \
  REDIRECT(Result, name##64, parameters, arguments)

namespace {

using sandbox::Links;
using sandbox::Place;
using sandbox::Use;
using Text = const char*;

Links links_of(int flags) { return flags & AT_SYMLINK_NOFOLLOW ? Links::kKeep : Links::kFollow; }

Place to_read(Text path, Links links = Links::kFollow) { return {path, Use::kRead, links}; }
Place to_read(int folder, Text path, int flags) { return {folder, path, Use::kRead, links_of(flags)}; }
Place to_change(Text path, Links links = Links::kFollow) { return {path, Use::kChange, links}; }
Place to_change(int folder, Text path, int flags) { return {folder, path, Use::kChange, links_of(flags)}; }
Place to_create(Text path, int folder = AT_FDCWD) { return {folder, path, Use::kCreate, Links::kKeep}; }
Place entry(Text path, int folder = AT_FDCWD) { return {folder, path, Use::kEntry, Links::kKeep}; }
Place to_move(Text path, int folder = AT_FDCWD) { return {folder, path, Use::kMove, Links::kKeep}; }

Place to_open(int folder, Text path, int flags) {
  if (flags & O_CREAT && flags & O_EXCL) return to_create(path, folder);
  const bool writes = (flags & O_ACCMODE) != O_RDONLY || flags & O_CREAT;
  const Use use = flags & O_TRUNC ? Use::kReplace : writes ? Use::kChange : Use::kRead;
  return {folder, path, use, flags & O_NOFOLLOW ? Links::kKeep : Links::kFollow};
}

Place to_open(Text path, Text mode) {
  if (strchr(mode, 'x')) return to_create(path);
  return {path, *mode == 'w' ? Use::kReplace : *mode == 'a' || strchr(mode, '+') ? Use::kChange : Use::kRead};
}

// Makes a temporary file in the sandbox, and gives its name to the caller's pattern.
template <typename Make>
int make_temporary(char* pattern, Make make) {
  sandbox::Path made;
  const Place place = to_create(pattern);
  const int result = make(made.add(place).text);
  const char* name = strrchr(made.text, '/');
  if (name && result >= 0) strcpy(pattern + strlen(pattern) - strlen(name + 1), name + 1);
  return result;
}

__attribute__((noinline)) Text library_at(Text path) {
  static thread_local char kept[PATH_MAX];
  if (!path || !strchr(path, '/')) return path;
  const Place place(path, Use::kRun);
  return place == path ? path : strcpy(kept, place);
}

// A socket's path has room for only 107 bytes, so one in the shadow tree is reached through its open folder.
template <typename Call>
int with_address(const sockaddr* address, socklen_t size, Use use, Call call) {
  sockaddr_un local{};
  if (!address || size > sizeof local || size <= offsetof(sockaddr_un, sun_path)) return call(address, size);
  memcpy(&local, address, size);
  if (local.sun_family != AF_UNIX || !local.sun_path[0]) return call(address, size);
  sandbox::Path given, actual;
  given.add(local.sun_path, strnlen(local.sun_path, sizeof local.sun_path));
  const Place place(given.text, use);
  char* name = strrchr(actual.add(place).text, '/');
  if (!name || strcmp(actual.text, given.text) == 0) return call(address, size);
  *name++ = '\0';
  const int folder = syscall(SYS_openat, AT_FDCWD, actual.text, O_PATH | O_CLOEXEC);
  snprintf(local.sun_path, sizeof local.sun_path, "/proc/%d/fd/%d/%s", getpid(), folder, name);
  const int result = call(reinterpret_cast<const sockaddr*>(&local), socklen_t{sizeof local}), error = errno;
  if (result != 0 || use != Use::kCreate) close(folder);  // others are told a listener's address, so that must last
  errno = error;
  return result;
}

}  // namespace

#define REDIRECT_OPEN(name, parameters, folder, ...)                                                    \
  EXPORT(int, name, parameters) {                                                                       \
    va_list rest;                                                                                       \
    va_start(rest, flags);                                                                              \
    const mode_t mode = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(rest, mode_t) : 0; \
    va_end(rest);                                                                                       \
    return ORIGINAL(name)(__VA_ARGS__ to_open(folder, path, flags), flags, mode);                       \
  }

// clang-format off
REDIRECT_OPEN(open, (Text path, int flags, ...), AT_FDCWD, )
REDIRECT_OPEN(open64, (Text path, int flags, ...), AT_FDCWD, )
REDIRECT_OPEN(openat, (int at, Text path, int flags, ...), at, at, )
REDIRECT_OPEN(openat64, (int at, Text path, int flags, ...), at, at, )
REDIRECT(int, __open_2, (Text path, int flags), (to_open(AT_FDCWD, path, flags), flags))
REDIRECT(int, __open64_2, (Text path, int flags), (to_open(AT_FDCWD, path, flags), flags))
REDIRECT(int, __openat_2, (int at, Text path, int flags), (at, to_open(at, path, flags), flags))
REDIRECT(int, __openat64_2, (int at, Text path, int flags), (at, to_open(at, path, flags), flags))
REDIRECT_BOTH(int, creat, (Text path, mode_t mode), (Place(path, Use::kReplace), mode))
REDIRECT_BOTH(void*, fopen, (Text path, Text mode), (to_open(path, mode), mode))
REDIRECT_BOTH(void*, freopen, (Text path, Text mode, void* file), (to_open(path, mode), mode, file))
REDIRECT(void*, opendir, (Text path), (to_read(path)))
REDIRECT(int, chdir, (Text path), (Place(path, Use::kEnter)))
REDIRECT(int, execv, (Text path, void* arguments), (Place(path, Use::kRun), arguments))
REDIRECT(int, execve, (Text path, void* arguments, void* variables), (Place(path, Use::kRun), arguments, variables))

REDIRECT_BOTH(int, stat, (Text path, void* out), (to_read(path), out))
REDIRECT_BOTH(int, lstat, (Text path, void* out), (to_read(path, Links::kKeep), out))
REDIRECT_BOTH(int, fstatat, (int at, Text path, void* out, int flags), (at, to_read(at, path, flags), out, flags))
REDIRECT_BOTH(int, __xstat, (int version, Text path, void* out), (version, to_read(path), out))
REDIRECT_BOTH(int, __lxstat, (int version, Text path, void* out), (version, to_read(path, Links::kKeep), out))
REDIRECT_BOTH(int, __fxstatat, (int version, int at, Text path, void* out, int flags),
              (version, at, to_read(at, path, flags), out, flags))
REDIRECT(int, statx, (int at, Text path, int flags, unsigned mask, void* out),
         (at, to_read(at, path, flags), flags, mask, out))
REDIRECT_BOTH(int, statvfs, (Text path, void* out), (to_read(path), out))
REDIRECT_BOTH(int, statfs, (Text path, void* out), (to_read(path), out))
REDIRECT(long, pathconf, (Text path, int name), (to_read(path), name))
REDIRECT(int, access, (Text path, int mode), (to_read(path), mode))
REDIRECT(int, euidaccess, (Text path, int mode), (to_read(path), mode))
REDIRECT(int, faccessat, (int at, Text path, int mode, int flags), (at, to_read(at, path, flags), mode, flags))
REDIRECT(ssize_t, readlink, (Text path, char* out, size_t size), (to_read(path, Links::kKeep), out, size))
REDIRECT(ssize_t, readlinkat, (int at, Text path, char* out, size_t size),
         (at, to_read(at, path, AT_SYMLINK_NOFOLLOW), out, size))
REDIRECT(ssize_t, listxattr, (Text path, char* out, size_t size), (to_read(path), out, size))
REDIRECT(ssize_t, llistxattr, (Text path, char* out, size_t size), (to_read(path, Links::kKeep), out, size))
REDIRECT(ssize_t, getxattr, (Text path, Text name, void* out, size_t size), (to_read(path), name, out, size))
REDIRECT(ssize_t, lgetxattr, (Text path, Text name, void* out, size_t size),
         (to_read(path, Links::kKeep), name, out, size))

REDIRECT_BOTH(int, truncate, (Text path, off_t size), (Place(path, size ? Use::kChange : Use::kReplace), size))
REDIRECT(int, chmod, (Text path, mode_t mode), (to_change(path), mode))
REDIRECT(int, fchmodat, (int at, Text path, mode_t mode, int flags), (at, to_change(at, path, flags), mode, flags))
REDIRECT(int, chown, (Text path, uid_t user, gid_t group), (to_change(path), user, group))
REDIRECT(int, fchownat, (int at, Text path, uid_t user, gid_t group, int flags),
         (at, to_change(at, path, flags), user, group, flags))
REDIRECT(int, utime, (Text path, const void* times), (to_change(path), times))
REDIRECT(int, utimes, (Text path, const void* times), (to_change(path), times))
REDIRECT(int, utimensat, (int at, Text path, const void* times, int flags),
         (at, to_change(at, path, flags), times, flags))
REDIRECT(int, lchmod, (Text path, mode_t mode), (to_change(path, Links::kKeep), mode))
REDIRECT(int, lchown, (Text path, uid_t user, gid_t group), (to_change(path, Links::kKeep), user, group))
REDIRECT(int, lutimes, (Text path, const void* times), (to_change(path, Links::kKeep), times))
REDIRECT(int, removexattr, (Text path, Text name), (to_change(path), name))
REDIRECT(int, lremovexattr, (Text path, Text name), (to_change(path, Links::kKeep), name))
REDIRECT(int, lsetxattr, (Text path, Text name, const void* value, size_t size, int flags),
         (to_change(path, Links::kKeep), name, value, size, flags))
REDIRECT(int, setxattr, (Text path, Text name, const void* value, size_t size, int flags),
         (to_change(path), name, value, size, flags))

REDIRECT(int, mkdir, (Text path, mode_t mode), (to_create(path), mode))
REDIRECT(int, mkdirat, (int at, Text path, mode_t mode), (at, to_create(path, at), mode))
REDIRECT(int, mkfifo, (Text path, mode_t mode), (to_create(path), mode))
REDIRECT(int, rmdir, (Text path), (entry(path)))
REDIRECT(int, remove, (Text path), (entry(path)))
REDIRECT(int, unlink, (Text path), (entry(path)))
REDIRECT(int, unlinkat, (int at, Text path, int flags), (at, entry(path, at), flags))
REDIRECT(int, symlink, (Text target, Text path), (target, to_create(path)))
REDIRECT(int, symlinkat, (Text target, int at, Text path), (target, at, to_create(path, at)))
REDIRECT(int, link, (Text from, Text to), (to_change(from, Links::kKeep), to_create(to)))
REDIRECT(int, linkat, (int from_at, Text from, int to_at, Text to, int flags),
         (from_at, to_change(from_at, from, flags & AT_SYMLINK_FOLLOW ? 0 : AT_SYMLINK_NOFOLLOW), to_at,
          to_create(to, to_at), flags))
REDIRECT(int, rename, (Text from, Text to), (to_move(from), entry(to)))
REDIRECT(int, renameat, (int from_at, Text from, int to_at, Text to),
         (from_at, to_move(from, from_at), to_at, entry(to, to_at)))
REDIRECT(int, renameat2, (int from_at, Text from, int to_at, Text to, unsigned flags),
         (from_at, to_move(from, from_at), to_at, entry(to, to_at), flags))
// clang-format on

#define REDIRECT_TEMPORARY(name, parameters, arguments)                                   \
  EXPORT(int, name, parameters) {                                                         \
    return make_temporary(pattern, [=](char* path) { return ORIGINAL(name) arguments; }); \
  }

REDIRECT_TEMPORARY(mkstemp, (char* pattern), (path))
REDIRECT_TEMPORARY(mkstemp64, (char* pattern), (path))
REDIRECT_TEMPORARY(mkostemp, (char* pattern, int flags), (path, flags))
REDIRECT_TEMPORARY(mkostemp64, (char* pattern, int flags), (path, flags))
REDIRECT_TEMPORARY(mkstemps, (char* pattern, int suffix), (path, suffix))

EXPORT(char*, mkdtemp, (char* pattern)) {
  return make_temporary(pattern, [](char* path) { return ORIGINAL(mkdtemp)(path) ? 0 : -1; }) < 0 ? nullptr : pattern;
}

EXPORT(char*, getcwd, (char* out, size_t size)) {
  char* path = ORIGINAL(getcwd)(out, size);
  if (path) sandbox::unshadow(path);
  return path;
}

EXPORT(char*, realpath, (Text path, char* out)) {
  // Without a version, the lookup would find an old one, which cannot allocate its result.
  static void* original;
  if (!original) original = dlvsym(RTLD_NEXT, "realpath", "GLIBC_2.3");
  char* found =
      (original ? reinterpret_cast<decltype(&kprof_realpath)>(original) : ORIGINAL(realpath))(to_read(path), out);
  if (found) sandbox::unshadow(found);
  return found;
}

// The loader searches the run path of whoever calls it. So this must end in a jump, which -O2 makes of it.
EXPORT(void*, dlopen, (Text path, int flags)) { return ORIGINAL(dlopen)(library_at(path), flags); }

EXPORT(int, bind, (int socket, const sockaddr* address, socklen_t size)) {
  return with_address(address, size, Use::kCreate, [=](auto... actual) { return ORIGINAL(bind)(socket, actual...); });
}

EXPORT(int, connect, (int socket, const sockaddr* address, socklen_t size)) {
  return with_address(address, size, Use::kRun, [=](auto... actual) { return ORIGINAL(connect)(socket, actual...); });
}

// A placeholder is no link to the job. With no type in an entry, the caller asks lstat, which knows that.
#define HIDE_LINKS(name)                                              \
  EXPORT(dirent64*, name, (void* folder)) {                           \
    dirent64* entry = ORIGINAL(name)(folder);                         \
    if (entry && entry->d_type == DT_LNK) entry->d_type = DT_UNKNOWN; \
    return entry;                                                     \
  }

HIDE_LINKS(readdir)
HIDE_LINKS(readdir64)
