#include "io/file.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <bit>
#include <system_error>

namespace weft {

static_assert(std::endian::native == std::endian::little, "token files are read as they lie");

bool path_exists(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::exists(path, ignored);
}

bool name_is_taken(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::exists(std::filesystem::symlink_status(path, ignored));
}

InputFile::InputFile(std::filesystem::path path) : path_(std::move(path)) {
  if (!descriptor_.open(path_, O_RDONLY))
    refuse("cannot read {}: {}", path_.string(), last_error());
  struct stat status {};
  if (fstat(descriptor_.number(), &status) != 0 || S_ISDIR(status.st_mode)) {
    refuse("{} is a folder, not a file", path_.string());
  }
  size_ = status.st_size;
}

size_t InputFile::read_next(char* out, size_t bytes) {
  const int64_t count = descriptor_.read(std::nullopt, out, static_cast<int64_t>(bytes));
  if (count < 0) fail("cannot read {}: {}", path_.string(), last_error());
  return count;
}

void InputFile::read_at(int64_t offset, void* out, int64_t bytes) const {
  read_exactly(descriptor_, path_, offset, out, bytes);
}

void read_exactly(const Descriptor& descriptor, const std::filesystem::path& path, int64_t offset,
                  void* out, int64_t bytes) {
  const int64_t count = descriptor.read(offset, out, bytes);
  if (count < 0) fail("cannot read {}: {}", path.string(), last_error());
  if (count < bytes) fail("{} has shrunk since it was opened", path.string());
}

}  // namespace weft
