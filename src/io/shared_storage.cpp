#include "io/shared_storage.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>

namespace weft {
namespace {

/// Lustre's `struct lov_user_md_v1`, which the extended attribute `lustre.lov` of a folder holds.
struct LustreLayout {
  uint32_t magic = 0x0BD10BD0;
  uint32_t pattern = 1;  // RAID 0
  uint64_t object[2] = {};
  uint32_t stripe_bytes = 0;
  uint16_t stripe_count = 0;
  uint16_t first_target = 0xFFFF;  // Lustre chooses it.
};

}  // namespace

void refresh_names(const std::filesystem::path& path) {
  // Opening a folder makes the client ask the server whether it has changed.
  std::filesystem::path folder = path.is_absolute() ? "" : ".";
  const auto open_and_close = [&] {
    const int descriptor = open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (descriptor >= 0) close(descriptor);
  };
  for (const std::filesystem::path& name : path) {
    open_and_close();
    folder /= name;
  }
  open_and_close();
}

void drop_cached_pages(const File& file) {
  posix_fadvise(file.descriptor(), 0, 0, POSIX_FADV_DONTNEED);
}

bool try_lock(const File& file, LockKind kind) {
  const int operation = kind == LockKind::shared ? LOCK_SH : LOCK_EX;
  return flock(file.descriptor(), operation | LOCK_NB) == 0 || errno != EWOULDBLOCK;
}

void stripe_new_files(const std::filesystem::path& folder, int64_t stripe_bytes, int64_t targets) {
  constexpr const char* attribute = "lustre.lov";
  LustreLayout inherited;
  // A progressive layout or a pool does not fit in this struct, and is someone's choice too.
  const bool fits =
      getxattr(folder.c_str(), attribute, &inherited, sizeof inherited) >= 0 || errno != ERANGE;
  if (!fits || inherited.stripe_count > 1) return;
  const LustreLayout layout{.stripe_bytes = static_cast<uint32_t>(stripe_bytes),
                            .stripe_count = static_cast<uint16_t>(targets)};
  setxattr(folder.c_str(), attribute, &layout, sizeof layout, 0);
}

}  // namespace weft
