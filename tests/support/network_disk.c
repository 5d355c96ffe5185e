// Preloaded into weft, this makes each process an NFS client for the files under checkpoints/.
//
// As in Linux, a page that is partly written is read first and later written back whole, and a file
// that another process has removed gives ESTALE even while it is open.
//
//   DISK_ROOT=FOLDER      The files under this folder are remote instead.
//   DISK_LOG=FOLDER       Each rank lists its calls there: NAME INODE OFFSET BYTES PATH.
//   DISK_READ_ONLY=1      Opening a file for writing is refused.
//   DISK_CORRUPTS=RANK    The values that this rank writes reach the disk with one bit changed.
//   DISK_PAUSE=PATH       The first read of values creates PATH, and waits until it is removed.
//   DISK_PAUSE_OPEN=RANK  Instead, this rank pauses before it first opens an index.
//   READ_FAULT=ERRNO      Reads fail with this error, or for 0 each return other wrong bytes,
//   READ_FAULT_PATH=TEXT  in files whose path holds this text,
//   READ_FAULT_TIMES=N    this many times.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <sys/xattr.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

enum { page_bytes = 65536, most_dirty_pages = 4096 };

// Only one thread at a time writes or syncs a shard.
static struct page {
  int descriptor;
  off_t offset;
  ssize_t length;
  char* bytes;
} dirty[most_dirty_pages];
static int dirty_count;

struct file {
  char path[PATH_MAX];
  struct stat status;
};

static int is_remote_path(const char* path) {
  return strstr(path, getenv("DISK_ROOT") ? getenv("DISK_ROOT") : "/checkpoints/") != NULL;
}

static int is_remote(int descriptor, struct file* file) {
  char link[64];
  snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
  const ssize_t length = readlink(link, file->path, sizeof file->path - 1);
  file->path[length < 0 ? 0 : length] = 0;
  return is_remote_path(file->path) && fstat(descriptor, &file->status) == 0;
}

static int is_shard(const struct file* file) { return strstr(file->path, "/shard-") != NULL; }

static const char* rank(void) {
  const char* text = getenv("PMIX_RANK");
  return text ? text : "0";
}

static void record(const char* call, const struct file* file, long offset, long bytes) {
  if (!getenv("DISK_LOG")) return;
  char path[PATH_MAX];
  snprintf(path, sizeof path, "%s/%s", getenv("DISK_LOG"), rank());
  FILE* log = fopen(path, "a");
  fprintf(log, "%s %lu %ld %ld %s\n", call, file->status.st_ino, offset, bytes, file->path);
  fclose(log);
}

static void pause_once(void) {
  static int done;
  const char* path = getenv("DISK_PAUSE");
  if (!path || done++) return;
  fclose(fopen(path, "w"));
  while (access(path, F_OK) == 0) usleep(10000);
}

int open(const char* path, int flags, ...) {
  va_list arguments;
  va_start(arguments, flags);
  const int mode = va_arg(arguments, int);
  va_end(arguments);
  const char* pausing = getenv("DISK_PAUSE_OPEN");
  if (pausing && strcmp(pausing, rank()) == 0 && strstr(path, "/index.h5")) pause_once();
  if ((flags & O_TMPFILE) == O_TMPFILE && is_remote_path(path)) {
    errno = EOPNOTSUPP;
    return -1;
  }
  if (getenv("DISK_READ_ONLY") && is_remote_path(path) && (flags & O_ACCMODE) != O_RDONLY) {
    errno = EACCES;
    return -1;
  }
  const int descriptor = REAL(open)(path, flags, mode);
  struct file file;
  if (descriptor >= 0 && (flags & O_CREAT) && is_remote(descriptor, &file)) {
    record("create", &file, 0, 0);
  }
  return descriptor;
}

static struct page* dirty_page(int descriptor, off_t offset) {
  for (int i = 0; i < dirty_count; ++i) {
    if (dirty[i].descriptor == descriptor && dirty[i].offset == offset) return &dirty[i];
  }
  if (dirty_count == most_dirty_pages) abort();
  char* bytes = malloc(page_bytes);
  const ssize_t length = REAL(pread)(descriptor, bytes, page_bytes, offset);
  dirty[dirty_count] = (struct page){descriptor, offset, length, bytes};
  return &dirty[dirty_count++];
}

static void write_cached(int descriptor, const char* data, off_t bytes, off_t offset) {
  for (off_t count = 0; bytes > 0; data += count, offset += count, bytes -= count) {
    const off_t skip = offset % page_bytes;
    count = bytes < page_bytes - skip ? bytes : page_bytes - skip;
    if (count == page_bytes) {
      REAL(pwrite)(descriptor, data, count, offset);
    } else {
      memcpy(dirty_page(descriptor, offset - skip)->bytes + skip, data, count);
    }
  }
}

ssize_t pwrite(int descriptor, const void* data, size_t bytes, off_t offset) {
  struct file file;
  if (!is_remote(descriptor, &file)) return REAL(pwrite)(descriptor, data, bytes, offset);
  record("write", &file, offset, bytes);
  if (!is_shard(&file)) return REAL(pwrite)(descriptor, data, bytes, offset);
  char* copy = memcpy(malloc(bytes), data, bytes);
  if (getenv("DISK_CORRUPTS") && strcmp(getenv("DISK_CORRUPTS"), rank()) == 0) copy[0] ^= 1;
  write_cached(descriptor, copy, bytes, offset);
  free(copy);
  return bytes;
}

// Some versions of Open MPI write HDF5's headers with these two.
ssize_t pwritev(int descriptor, const struct iovec* parts, int count, off_t offset) {
  const ssize_t bytes = REAL(pwritev)(descriptor, parts, count, offset);
  struct file file;
  if (is_remote(descriptor, &file)) record("write", &file, offset, bytes);
  return bytes;
}

ssize_t writev(int descriptor, const struct iovec* parts, int count) {
  struct file file;
  if (!is_remote(descriptor, &file)) return REAL(writev)(descriptor, parts, count);
  const off_t offset = lseek(descriptor, 0, SEEK_CUR);
  const ssize_t bytes = REAL(writev)(descriptor, parts, count);
  record("write", &file, offset, bytes);
  return bytes;
}

ssize_t write(int descriptor, const void* data, size_t bytes) {
  struct file file;
  if (!is_remote(descriptor, &file)) return REAL(write)(descriptor, data, bytes);
  return writev(descriptor, &(struct iovec){(void*)data, bytes}, 1);
}

int fsync(int descriptor) {
  struct file file;
  for (int i = is_remote(descriptor, &file) ? dirty_count : 0; i-- > 0;) {
    if (dirty[i].descriptor != descriptor) continue;
    REAL(pwrite)(descriptor, dirty[i].bytes, dirty[i].length, dirty[i].offset);
    free(dirty[i].bytes);
    dirty[i] = dirty[--dirty_count];
  }
  return REAL(fsync)(descriptor);
}

ssize_t pread(int descriptor, void* data, size_t bytes, off_t offset) {
  static int faults;
  struct file file;
  if (!is_remote(descriptor, &file)) return REAL(pread)(descriptor, data, bytes, offset);
  if (!getenv("DISK_PAUSE_OPEN") && is_shard(&file) && offset > 0) pause_once();
  if (fstat(descriptor, &file.status) == 0 && file.status.st_nlink == 0) {
    errno = ESTALE;
    return -1;
  }
  record("read", &file, offset, bytes);
  const ssize_t count = REAL(pread)(descriptor, data, bytes, offset);
  if (!getenv("READ_FAULT") || !strstr(file.path, getenv("READ_FAULT_PATH")) ||
      faults >= atoi(getenv("READ_FAULT_TIMES"))) {
    return count;
  }
  ++faults;
  errno = atoi(getenv("READ_FAULT"));
  if (errno != 0) return -1;
  ((char*)data)[count - 1] ^= (char)faults;
  return count;
}

int posix_fadvise(int descriptor, off_t offset, off_t bytes, int advice) {
  struct file file;
  if (advice == POSIX_FADV_DONTNEED && is_remote(descriptor, &file)) {
    record("uncache", &file, offset, bytes);
  }
  return REAL(posix_fadvise)(descriptor, offset, bytes, advice);
}

// The log gets the stripe count and the stripe size of Lustre's `struct lov_user_md_v1`.
int setxattr(const char* path, const char* name, const void* value, size_t bytes, int flags) {
  if (strcmp(name, "lustre.lov") != 0) return REAL(setxattr)(path, name, value, bytes, flags);
  struct file file = {0};
  snprintf(file.path, sizeof file.path, "%s", path);
  if (bytes == 32 && ((const unsigned*)value)[0] == 0x0BD10BD0) {
    record("stripe", &file, ((const unsigned short*)value)[14], ((const unsigned*)value)[6]);
  }
  return 0;
}
