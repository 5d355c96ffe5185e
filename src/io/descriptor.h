// The system calls under weft's files, which go on after a signal or a short count. A failure
// leaves its cause in errno: only the caller knows whether the input or the machine is at fault.
#pragma once

#include <cerrno>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "base/counts.h"

namespace weft {

template <class Call>
auto despite_signals(Call call) {
  auto result = call();
  while (result < 0 && errno == EINTR) result = call();
  return result;
}

/// errno in words.
std::string last_error();

/// Owns an open file or folder.
class Descriptor {
 public:
  Descriptor() = default;
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor();

  /// `flags` are those of open(2). It may be tried again until it succeeds.
  [[nodiscard]] bool open(const std::filesystem::path& path, int flags);
  int number() const { return number_; }

  /// Returns how many bytes it read, fewer only at the end of the file, or -1. Without an offset
  /// it reads on from the last such call, as a pipe needs.
  [[nodiscard]] int64_t read(std::optional<int64_t> offset, void* out, int64_t bytes) const;
  [[nodiscard]] bool write(int64_t offset, std::string_view bytes) const;
  [[nodiscard]] bool sync() const;

 private:
  int number_ = -1;
};

}  // namespace weft
