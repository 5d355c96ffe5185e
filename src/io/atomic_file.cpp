#include "io/atomic_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cstdio>
#include <random>

#include "io/file.h"

namespace weft {
namespace {

constexpr size_t write_buffer_bytes = 1 << 20;

}  // namespace

AtomicFile::AtomicFile(std::filesystem::path path) : path_(std::move(path)) {
  const std::filesystem::path folder = std::filesystem::absolute(path_).parent_path();
  temporary_ = folder / fmt::format(".weft-{:08x}.partial", std::random_device()());
#ifdef O_TMPFILE
  // A file without a name leaves nothing behind when the process is killed.
  if (path_exists("/proc/self/fd") && descriptor_.open(folder, O_TMPFILE | O_RDWR)) return;
#endif
  if (!descriptor_.open(temporary_, O_CREAT | O_EXCL | O_RDWR)) {
    refuse("cannot write in {}: {}", folder.string(), last_error());
  }
  named_ = true;
}

AtomicFile::~AtomicFile() {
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
  if (!descriptor_.sync()) fail_to_write();
  if (named_) return;
  const std::string self = fmt::format("/proc/self/fd/{}", descriptor_.number());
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
  if (!descriptor_.write(offset, bytes)) fail_to_write();
}

void AtomicFile::fail_to_write() const {
  const std::string cause = last_error();
  fail("cannot write {}: {}", path_.string(), cause);
}

}  // namespace weft
