#include "io/file.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cerrno>
#include <chrono>
#include <random>
#include <system_error>
#include <thread>

namespace weft {

static_assert(std::endian::native == std::endian::little, "token files are read as they lie");

namespace {

template <class Call>
auto despite_signals(Call call) {
  auto result = call();
  while (result < 0 && errno == EINTR) result = call();
  return result;
}

/// These are what NFS, Lustre and GPFS clients report while a server is away or has evicted them.
bool is_transient(int number) {
  constexpr std::array transient{EIO,       ESTALE,       EAGAIN,    ETIMEDOUT,    ENOTCONN,
                                 ESHUTDOWN, ECONNRESET,   EREMOTEIO, ECONNABORTED, ENOLINK,
                                 EHOSTDOWN, EHOSTUNREACH, ENETDOWN,  ENETUNREACH,  ECOMM};
  return std::ranges::find(transient, number) != transient.end();
}

/// Repeats a system call that reads `path` until it succeeds or fails with a lasting error.
template <class Call>
auto despite_transient_errors(const std::filesystem::path& path, Call call) {
  for (std::chrono::milliseconds wait(10);; wait *= 4) {
    const auto result = despite_signals(call);
    if (result >= 0 || !is_transient(errno)) return result;
    if (wait > std::chrono::seconds(3)) {
      const std::string cause = std::generic_category().message(errno);
      report_lost("cannot read {}: {}. Run the same command again when the file system is back.",
                  path.string(), cause);
    }
    std::this_thread::sleep_for(wait);
  }
}

int open_flags(File::Mode mode) {
  using enum File::Mode;
  switch (mode) {
    case read:
      return O_RDONLY | O_NONBLOCK;  // Opening a pipe would otherwise wait for a writer.
    case stream:
      return O_RDONLY;
    case folder:
      return O_RDONLY | O_DIRECTORY;
    case write:
      return O_RDWR;
    case create:
      return O_RDWR | O_CREAT;
    case unnamed:
      return O_RDWR | O_TMPFILE;
    case append:
      return O_WRONLY | O_CREAT | O_APPEND;
    case replace:
      return O_WRONLY | O_CREAT | O_TRUNC;
  }
  return 0;
}

bool only_reads(File::Mode mode) { return (open_flags(mode) & O_ACCMODE) == O_RDONLY; }

/// Returns the descriptor, or -1 with the cause in errno.
int open_and_examine(const std::filesystem::path& path, File::Mode mode, struct stat& status) {
  const int descriptor = open(path.c_str(), open_flags(mode) | O_CLOEXEC, 0666);
  if (descriptor < 0 || fstat(descriptor, &status) == 0) return descriptor;
  const int number = errno;
  close(descriptor);
  errno = number;
  return -1;
}

/// A clone made without Git LFS has a few lines of text in place of each large file.
bool is_lfs_pointer(int descriptor, const struct stat& status) {
  constexpr std::string_view mark = "version https://git-lfs";
  if (!S_ISREG(status.st_mode) || status.st_size > 1024) return false;
  std::string start(mark.size(), '\0');
  return pread(descriptor, start.data(), start.size(), 0) > 0 && start == mark;
}

/// `call` writes a part of the remaining bytes and returns their number.
template <class Call>
void write_all(const std::filesystem::path& path, std::string_view bytes, Call call) {
  while (!bytes.empty()) {
    const ssize_t count = despite_signals([&] { return call(bytes); });
    if (count <= 0) throw FileError("write", path, count == 0 ? ENOSPC : errno);
    bytes.remove_prefix(count);
  }
}

bool can_examine(const std::filesystem::path& path, int flags) {
  struct stat status {};
  const auto examine = [&] { return fstatat(AT_FDCWD, path.c_str(), &status, flags); };
  return despite_transient_errors(path, examine) == 0;
}

}  // namespace

/// A write that meets a transient error ends in ExitCode::lost, so that the job is requeued.
FileError::FileError(std::string_view action, const std::filesystem::path& path, int number)
    : FileError(is_transient(number) ? ExitCode::lost : ExitCode::failed,
                fmt::format("cannot {} {}: {}{}", action, path.string(),
                            std::generic_category().message(number),
                            number == ENOSPC || number == EDQUOT
                                ? ". The disk is full: free some space, then run the same command "
                                  "again"
                                : ""),
                number) {}

File::File(std::filesystem::path path, Mode mode) : path_(std::move(path)), mode_(mode) {
  const auto open = [&] { return open_and_examine(path_, mode, status_); };
  descriptor_ = only_reads(mode) ? despite_transient_errors(path_, open) : despite_signals(open);
  if (descriptor_ < 0) {
    const int number = errno;
    const FileError error(only_reads(mode) ? "read" : "write", path_, number);
    const bool is_input = only_reads(mode) && number != EMFILE && number != ENFILE;
    throw FileError(is_input ? ExitCode::bad_input : error.code(), error.what(), number);
  }
  const bool is_folder = S_ISDIR(status_.st_mode);
  if (mode == Mode::read ? !S_ISREG(status_.st_mode) : mode == Mode::stream && is_folder) {
    close(descriptor_);
    const char* what = is_folder ? " is a folder, not a file" : " is not a regular file";
    throw FileError(ExitCode::bad_input, path_.string() + what, is_folder ? EISDIR : ESPIPE);
  }
  if (only_reads(mode) && is_lfs_pointer(descriptor_, status_)) {
    close(descriptor_);
    refuse("{} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder.",
           path_.string());
  }
}

File::File(File&& other) noexcept
    : path_(std::move(other.path_)),
      mode_(other.mode_),
      descriptor_(std::exchange(other.descriptor_, -1)),
      status_(other.status_),
      position_(other.position_) {}

File::~File() {
  if (descriptor_ >= 0) close(descriptor_);
}

int64_t File::size() const {
  if (only_reads(mode_)) return status_.st_size;
  struct stat now {};
  if (fstat(descriptor_, &now) != 0) throw FileError("examine", path_, errno);
  return now.st_size;
}

/// A stale NFS handle never recovers, but the path may still lead to the same content. The
/// descriptor keeps its number, since other threads may be reading through it.
void File::reopen() const {
  struct stat now {};
  const int fresh = open_and_examine(path_, mode_, now);
  if (fresh < 0) return;
  const bool same = now.st_size == status_.st_size &&
                    now.st_mtim.tv_sec == status_.st_mtim.tv_sec &&
                    now.st_mtim.tv_nsec == status_.st_mtim.tv_nsec;
  if (same) dup3(fresh, descriptor_, O_CLOEXEC);
  close(fresh);
  if (!same) report_lost("{} was replaced while it was being read.", path_.string());
}

int64_t File::read_some(int64_t offset, void* out, int64_t bytes) const {
  const bool is_regular = S_ISREG(status_.st_mode);
  int64_t done = 0;
  bool stale = false;
  while (done < bytes) {
    const ssize_t count = despite_transient_errors(path_, [&] {
      if (stale) reopen();
      char* rest = static_cast<char*>(out) + done;
      const ssize_t result = is_regular ? pread(descriptor_, rest, bytes - done, offset + done)
                                        : ::read(descriptor_, rest, bytes - done);
      stale = result < 0 && errno == ESTALE && only_reads(mode_);
      return result;
    });
    if (count < 0) throw FileError("read", path_, errno);
    if (count == 0) break;
    done += count;
  }
  return done;
}

void File::read_at(int64_t offset, void* out, int64_t bytes) const {
  if (read_some(offset, out, bytes) == bytes) return;
  throw FileError(ExitCode::failed, path_.string() + " has shrunk since it was opened", ENODATA);
}

std::string File::read_up_to(int64_t bytes) const {
  std::string text(bytes, '\0');
  text.resize(read_some(0, text.data(), bytes));
  return text;
}

int64_t File::read_next(void* out, int64_t bytes) {
  const int64_t count = read_some(position_, out, bytes);
  position_ += count;
  return count;
}

void File::write(int64_t offset, std::string_view bytes) {
  const int64_t end = offset + std::ssize(bytes);
  write_all(path_, bytes, [&](std::string_view rest) {
    return pwrite(descriptor_, rest.data(), rest.size(), end - std::ssize(rest));
  });
}

void File::append(std::string_view bytes) {
  write_all(path_, bytes,
            [&](std::string_view rest) { return ::write(descriptor_, rest.data(), rest.size()); });
}

void File::resize(int64_t bytes) {
  if (despite_signals([&] { return ftruncate(descriptor_, bytes); }) != 0) {
    throw FileError("resize", path_, errno);
  }
}

void File::reserve(int64_t bytes) {
  // posix_fallocate would fall back to touching every block, which doubles a save's writes.
  if (despite_signals([&] { return fallocate(descriptor_, 0, 0, bytes); }) == 0) return;
  if (errno != EOPNOTSUPP && errno != ENOSYS) throw FileError("reserve space for", path_, errno);
  resize(bytes);
}

void File::start_writeback(int64_t offset, int64_t bytes) {
  // This is only a hint. An error in these writes comes out of sync().
  sync_file_range(descriptor_, offset, bytes, SYNC_FILE_RANGE_WRITE);
}

void File::sync() {
  // Some file systems cannot sync a folder, and say so with EINVAL.
  if (despite_signals([&] { return fsync(descriptor_); }) != 0 && errno != EINVAL) {
    throw FileError("sync", path_, errno);
  }
}

bool path_exists(const std::filesystem::path& path) { return can_examine(path, 0); }

bool name_is_taken(const std::filesystem::path& path) {
  return can_examine(path, AT_SYMLINK_NOFOLLOW);
}

void create_folder(const std::filesystem::path& folder) {
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (error) throw FileError("create the folder", folder, error.value());
}

void rename_path(const std::filesystem::path& from, const std::filesystem::path& to) {
  std::error_code error;
  std::filesystem::rename(from, to, error);
  if (error) throw FileError(fmt::format("rename {} to", from.string()), to, error.value());
}

void sync_path(const std::filesystem::path& path) {
  std::error_code ignored;
  File(path, is_directory(path, ignored) ? File::Mode::folder : File::Mode::read).sync();
}

std::string unique_token() {
  std::random_device random;
  return fmt::format("{:08x}{:08x}", random(), random());
}

}  // namespace weft
