#include "io/atomic_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

namespace weft {

AtomicFile::AtomicFile(const std::filesystem::path& path)
    : temporary_(absolute(path).replace_filename(fmt::format(".weft-{}.partial", unique_token()))),
      file_(create()) {
  file_.path_ = path;  // Errors should name the file that the user asked for.
}

File AtomicFile::create() {
  const std::filesystem::path folder = temporary_.parent_path();
  try {
    // A file without a name leaves nothing behind when the process is killed.
    if (path_exists("/proc/self/fd")) return File(folder, File::Mode::unnamed);
  } catch (const FileError&) {  // NFS and Lustre have no such files.
  }
  try {
    named_ = true;
    return File(temporary_, File::Mode::create);
  } catch (const FileError& error) {
    refuse("cannot write in {}: {}", folder.string(),
           std::generic_category().message(error.number()));
  }
}

AtomicFile::~AtomicFile() {
  if (named_) unlink(temporary_.c_str());
}

void AtomicFile::append(std::string_view bytes) {
  constexpr size_t buffer_bytes = 1 << 20;
  buffer_ += bytes;
  if (buffer_.size() >= buffer_bytes) flush();
}

void AtomicFile::overwrite(int64_t offset, std::string_view bytes) {
  flush();
  file_.write(offset, bytes);
}

void AtomicFile::read_back(int64_t offset, void* out, int64_t bytes) {
  flush();
  file_.read_at(offset, out, bytes);
}

void AtomicFile::seal() {
  flush();
  file_.sync();
  if (named_) return;
  const std::string self = fmt::format("/proc/self/fd/{}", file_.descriptor());
  if (linkat(AT_FDCWD, self.c_str(), AT_FDCWD, temporary_.c_str(), AT_SYMLINK_FOLLOW) != 0) {
    throw FileError("write", file_.path(), errno);
  }
  named_ = true;
}

void AtomicFile::publish() {
  seal();
  rename_path(temporary_, file_.path());
  named_ = false;
}

void AtomicFile::flush() {
  file_.write(flushed_, buffer_);
  flushed_ += std::ssize(buffer_);
  buffer_.clear();
}

}  // namespace weft
