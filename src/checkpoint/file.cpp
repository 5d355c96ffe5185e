#include "checkpoint/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <random>

namespace weft::checkpoint {
namespace {

int open_flags(File::Mode mode) {
  // Without O_NONBLOCK, a pipe under a checkpoint's file name would block for ever.
  if (mode == File::Mode::read) return O_RDONLY | O_NONBLOCK;
  return mode == File::Mode::write ? O_RDWR : O_RDWR | O_CREAT;
}

std::string_view cure_for(int number) {
  if (number != ENOSPC && number != EDQUOT) return "";
  return ". The disk is full: free some space, then run the same command again";
}

}  // namespace

FileError::FileError(std::string_view action, const std::filesystem::path& path, int number)
    : Error(ExitCode::failed,
            fmt::format("cannot {} {}: {}{}", action, path.string(),
                        std::generic_category().message(number), cure_for(number))),
      number_(number) {}

File::File(std::filesystem::path path, Mode mode) : path_(std::move(path)) {
  if (!descriptor_.open(path_, open_flags(mode))) {
    throw FileError(mode == Mode::create ? "create" : "open", path_, errno);
  }
}

int64_t File::size() const {
  struct stat status {};
  if (fstat(descriptor(), &status) != 0) throw FileError("examine", path_, errno);
  return status.st_size;
}

int64_t File::read_some(int64_t offset, void* out, int64_t bytes) const {
  const int64_t count = descriptor_.read(offset, out, bytes);
  if (count < 0) throw FileError("read", path_, errno);
  return count;
}

void File::read(int64_t offset, void* out, int64_t bytes) const {
  if (read_some(offset, out, bytes) < bytes) {
    throw FileError("read to the end of", path_, EIO);
  }
}

std::string File::read_up_to(int64_t bytes) const {
  std::string text(bytes, '\0');
  text.resize(read_some(0, text.data(), bytes));
  return text;
}

void File::write(int64_t offset, std::string_view bytes) {
  if (!descriptor_.write(offset, bytes)) throw FileError("write", path_, errno);
}

void File::resize(int64_t bytes) {
  if (despite_signals([&] { return ftruncate(descriptor(), bytes); }) != 0) {
    throw FileError("resize", path_, errno);
  }
}

void File::reserve(int64_t bytes) {
  // Not posix_fallocate: where it must, that touches every block, which doubles a save's writes.
  if (despite_signals([&] { return fallocate(descriptor(), 0, 0, bytes); }) == 0) return;
  if (errno != EOPNOTSUPP && errno != ENOSYS) throw FileError("reserve space for", path_, errno);
  resize(bytes);
}

void File::start_writeback(int64_t offset, int64_t bytes) {
  // Only a hint. An error in these writes comes out of sync().
  sync_file_range(descriptor(), offset, bytes, SYNC_FILE_RANGE_WRITE);
}

void File::sync() {
  if (!descriptor_.sync()) throw FileError("sync", path_, errno);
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

std::string unique_token() {
  std::random_device random;
  return fmt::format("{:08x}{:08x}", random(), random());
}

}  // namespace weft::checkpoint
