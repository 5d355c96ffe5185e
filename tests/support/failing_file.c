// Preloaded into weft, this makes the reads and writes of some files fail.
//
//   FAILING_PATH=TEXT    The files whose path holds this text fail,
//   FAILING_AFTER=PATH   once this path exists,
//   FAILING_ERRNO=116    with this error. With 0, the call never returns.
//   FAILING_MARK=PATH    This folder is made at the first failure.
//   FAILING_ONCE=1       Only that first call fails.
//
// With FAILING_SIGNAL=9 and FAILING_CALL=N, no call fails. Instead the process gets that signal
// just before its Nth read or write of those files.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static int fails(int descriptor) {
  char link[64];
  char path[PATH_MAX] = "";
  snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
  if (readlink(link, path, sizeof path - 1) < 0 || !strstr(path, getenv("FAILING_PATH"))) return 0;
  if (getenv("FAILING_SIGNAL")) {
    static _Atomic int calls;
    if (++calls == atoi(getenv("FAILING_CALL"))) kill(getpid(), atoi(getenv("FAILING_SIGNAL")));
    return 0;
  }
  if (access(getenv("FAILING_AFTER"), F_OK) != 0) return 0;
  if (mkdir(getenv("FAILING_MARK"), 0700) != 0 && getenv("FAILING_ONCE")) return 0;
  const int number = atoi(getenv("FAILING_ERRNO"));
  while (number == 0) sleep(1);
  errno = number;
  return 1;
}

ssize_t read(int descriptor, void* data, size_t bytes) {
  return fails(descriptor) ? -1 : REAL(read)(descriptor, data, bytes);
}

ssize_t pread(int descriptor, void* data, size_t bytes, off_t offset) {
  return fails(descriptor) ? -1 : REAL(pread)(descriptor, data, bytes, offset);
}

ssize_t write(int descriptor, const void* data, size_t bytes) {
  return fails(descriptor) ? -1 : REAL(write)(descriptor, data, bytes);
}

ssize_t pwrite(int descriptor, const void* data, size_t bytes, off_t offset) {
  return fails(descriptor) ? -1 : REAL(pwrite)(descriptor, data, bytes, offset);
}
