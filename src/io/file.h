// Reading files, with errors that name them.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "io/descriptor.h"

namespace weft {

class InputFile {
 public:
  explicit InputFile(std::filesystem::path path);

  const std::filesystem::path& path() const { return path_; }
  int64_t size() const { return size_; }

  /// Reads on from the last such call, so it serves pipes too. Short only at the end.
  size_t read_next(char* out, size_t bytes);
  void read_at(int64_t offset, void* out, int64_t bytes) const;

  template <class T>
  T read_at(int64_t offset) const {
    T value{};
    read_at(offset, &value, sizeof value);
    return value;
  }

 private:
  std::filesystem::path path_;
  Descriptor descriptor_;
  int64_t size_ = 0;
};

/// For bytes that the file is known to have. `path` is for messages.
void read_exactly(const Descriptor& descriptor, const std::filesystem::path& path, int64_t offset,
                  void* out, int64_t bytes);

template <class T>
std::string_view bytes_of(const T* values, size_t count = 1) {
  return {reinterpret_cast<const char*>(values), count * sizeof(T)};
}

/// False also where the path cannot be looked at.
bool path_exists(const std::filesystem::path& path);
/// The same, but a broken link counts.
bool name_is_taken(const std::filesystem::path& path);

}  // namespace weft
