#include "io/descriptor.h"

#include <fcntl.h>
#include <unistd.h>

#include <system_error>

namespace weft {

std::string last_error() { return std::generic_category().message(errno); }

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

bool Descriptor::open(const std::filesystem::path& path, int flags) {
  expect(number_ < 0, "a descriptor that is not open yet");
  number_ = despite_signals([&] { return ::open(path.c_str(), flags | O_CLOEXEC, 0666); });
  return number_ >= 0;
}

int64_t Descriptor::read(std::optional<int64_t> offset, void* out, int64_t bytes) const {
  int64_t done = 0;
  while (done < bytes) {
    char* rest = static_cast<char*>(out) + done;
    const int64_t count = despite_signals([&] {
      return offset ? pread(number_, rest, bytes - done, *offset + done)
                    : ::read(number_, rest, bytes - done);
    });
    if (count < 0) return -1;
    if (count == 0) break;
    done += count;
  }
  return done;
}

bool Descriptor::write(int64_t offset, std::string_view bytes) const {
  while (!bytes.empty()) {
    const int64_t count =
        despite_signals([&] { return pwrite(number_, bytes.data(), bytes.size(), offset); });
    if (count == 0) errno = ENOSPC;
    if (count <= 0) return false;
    bytes.remove_prefix(count);
    offset += count;
  }
  return true;
}

bool Descriptor::sync() const {
  // Some file systems cannot sync a folder, and say so with EINVAL.
  return despite_signals([&] { return fsync(number_); }) == 0 || errno == EINVAL;
}

}  // namespace weft
