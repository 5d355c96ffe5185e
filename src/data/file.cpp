#include "data/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <bit>
#include <cerrno>
#include <random>
#include <system_error>

namespace weft {
namespace {

static_assert(std::endian::native == std::endian::little, "token files are read as they lie");

constexpr size_t write_buffer_bytes = 1 << 20;

std::string last_error() { return std::generic_category().message(errno); }

void read_exactly(int descriptor, const std::filesystem::path& path, int64_t offset, void* out,
                  int64_t bytes) {
  for (int64_t done = 0; done < bytes;) {
    ssize_t got = pread(descriptor, static_cast<char*>(out) + done, bytes - done, offset + done);
    if (got < 0 && errno == EINTR) continue;
    if (got < 0) fail("cannot read {}: {}", path.string(), last_error());
    if (got == 0) fail("{} has shrunk since it was opened", path.string());
    done += got;
  }
}

}  // namespace

bool path_exists(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::exists(path, ignored);
}

InputFile::InputFile(std::filesystem::path path) : path_(std::move(path)) {
  descriptor_ = open(path_.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor_ < 0) refuse("cannot read {}: {}", path_.string(), last_error());
  struct stat status {};
  if (fstat(descriptor_, &status) != 0 || S_ISDIR(status.st_mode)) {
    close(descriptor_);
    refuse("{} is a folder, not a file", path_.string());
  }
  size_ = status.st_size;
}

InputFile::~InputFile() { close(descriptor_); }

size_t InputFile::read_next(char* out, size_t bytes) {
  size_t done = 0;
  while (done < bytes) {
    ssize_t got = read(descriptor_, out + done, bytes - done);
    if (got < 0 && errno == EINTR) continue;
    if (got < 0) fail("cannot read {}: {}", path_.string(), last_error());
    if (got == 0) break;
    done += got;
  }
  return done;
}

void InputFile::read_at(int64_t offset, void* out, int64_t bytes) const {
  read_exactly(descriptor_, path_, offset, out, bytes);
}

NewFolders::NewFolders(const std::filesystem::path& folder, std::string_view cure) {
  std::filesystem::path missing = std::filesystem::absolute(folder);
  for (; missing.has_relative_path() && !path_exists(missing); missing = missing.parent_path()) {
    created_.push_back(missing);
  }
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (!error && access(folder.c_str(), W_OK) != 0) error.assign(errno, std::generic_category());
  if (!error) return;
  remove_empty();
  refuse("cannot write in {}: {}.{}{}", folder.string(), error.message(), cure.empty() ? "" : " ",
         cure);
}

void NewFolders::remove_empty() const {
  for (const std::filesystem::path& folder : created_) rmdir(folder.c_str());
}

AtomicFile::AtomicFile(std::filesystem::path path) : path_(std::move(path)) {
  const std::filesystem::path folder = std::filesystem::absolute(path_).parent_path();
  temporary_ = folder / fmt::format(".weft-{:08x}.partial", std::random_device()());
#ifdef O_TMPFILE
  // A file without a name leaves nothing behind when the process is killed.
  if (path_exists("/proc/self/fd")) {
    descriptor_ = open(folder.c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, 0666);
  }
#endif
  if (descriptor_ >= 0) return;
  descriptor_ = open(temporary_.c_str(), O_CREAT | O_EXCL | O_RDWR | O_CLOEXEC, 0666);
  if (descriptor_ < 0) refuse("cannot write in {}: {}", folder.string(), last_error());
  named_ = true;
}

AtomicFile::~AtomicFile() {
  close(descriptor_);
  if (named_) unlink(temporary_.c_str());
}

void AtomicFile::append(std::string_view bytes) {
  buffer_ += bytes;
  if (buffer_.size() >= write_buffer_bytes) flush();
}

void AtomicFile::overwrite(int64_t offset, std::string_view bytes) {
  flush();
  write_at(offset, bytes);
}

void AtomicFile::read_back(int64_t offset, void* out, int64_t bytes) {
  flush();
  read_exactly(descriptor_, path_, offset, out, bytes);
}

void AtomicFile::seal() {
  flush();
  if (fsync(descriptor_) != 0) fail_to_write();
  if (named_) return;
  const std::string self = fmt::format("/proc/self/fd/{}", descriptor_);
  if (linkat(AT_FDCWD, self.c_str(), AT_FDCWD, temporary_.c_str(), AT_SYMLINK_FOLLOW) != 0) {
    fail_to_write();
  }
  named_ = true;
}

void AtomicFile::publish() {
  seal();
  if (rename(temporary_.c_str(), path_.c_str()) != 0) fail_to_write();
  named_ = false;
}

void AtomicFile::flush() {
  write_at(flushed_, buffer_);
  flushed_ += std::ssize(buffer_);
  buffer_.clear();
}

void AtomicFile::write_at(int64_t offset, std::string_view bytes) {
  while (!bytes.empty()) {
    ssize_t put = pwrite(descriptor_, bytes.data(), bytes.size(), offset);
    if (put < 0 && errno == EINTR) continue;
    if (put <= 0) fail_to_write();
    bytes.remove_prefix(put);
    offset += put;
  }
}

void AtomicFile::fail_to_write() const {
  const std::string cause = last_error();
  fail("cannot write {}: {}", path_.string(), cause);
}

}  // namespace weft
