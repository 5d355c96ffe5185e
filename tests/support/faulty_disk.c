// Preloaded into weft, this stands in for file systems that a test machine does not have.
//
//   FAULTY_NO_LOCKS=1     flock is refused.
//   FAULTY_NO_LINKS=1     Hard links are refused.
//   FAULTY_KILL=TEXT      SIGKILL ends the process before it syncs a file with this in its path.
//   FAULTY_SHORT=1        pread and pwrite move 1,000 bytes at most, as Linux does 2 GiB.
//   FAULTY_CALL=NAME      fallocate, pwrite or fsync finds the disk full, in a checkpoint's files,
//   FAULTY_RANKS=13       on these ranks (a digit each),
//   FAULTY_AFTER=PATH     once this path exists.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static int has_in_path(int descriptor, const char* text) {
  char link[64];
  char path[PATH_MAX] = "";
  snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
  return readlink(link, path, sizeof path - 1) >= 0 && strstr(path, text);
}

static int is_full(const char* call, int descriptor) {
  const char* faulty = getenv("FAULTY_CALL");
  const char* rank = getenv("OMPI_COMM_WORLD_RANK");
  if (!faulty || !rank || strcmp(faulty, call) != 0) return 0;
  if (!strstr(getenv("FAULTY_RANKS"), rank) || access(getenv("FAULTY_AFTER"), F_OK) != 0) return 0;
  if (!has_in_path(descriptor, "/.unpublished-")) return 0;
  errno = ENOSPC;
  return 1;
}

int fallocate(int descriptor, int mode, off_t offset, off_t bytes) {
  return is_full("fallocate", descriptor) ? -1 : REAL(fallocate)(descriptor, mode, offset, bytes);
}

static size_t at_most(size_t bytes) {
  return getenv("FAULTY_SHORT") && bytes > 1000 ? 1000 : bytes;
}

ssize_t pread(int descriptor, void* data, size_t bytes, off_t offset) {
  return REAL(pread)(descriptor, data, at_most(bytes), offset);
}

ssize_t pwrite(int descriptor, const void* data, size_t bytes, off_t offset) {
  if (is_full("pwrite", descriptor)) return -1;
  return REAL(pwrite)(descriptor, data, at_most(bytes), offset);
}

int fsync(int descriptor) {
  const char* fatal = getenv("FAULTY_KILL");
  if (fatal && has_in_path(descriptor, fatal)) raise(SIGKILL);
  return is_full("fsync", descriptor) ? -1 : REAL(fsync)(descriptor);
}

int link(const char* from, const char* to) {
  if (!getenv("FAULTY_NO_LINKS")) return REAL(link)(from, to);
  errno = EPERM;
  return -1;
}

int flock(int descriptor, int operation) {
  if (!getenv("FAULTY_NO_LOCKS")) return REAL(flock)(descriptor, operation);
  errno = ENOLCK;
  return -1;
}
