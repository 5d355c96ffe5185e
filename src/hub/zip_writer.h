#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "base/counts.h"

namespace weft::hub {

struct ZipEntry {
  std::string name;  ///< ASCII
  int64_t size = 0;
  /// Returns the next bytes after the first `written`. They are valid until the next call.
  std::function<std::string_view(int64_t written)> next;

  static ZipEntry of(std::string name, std::string content);
};

/// Entries are not compressed and start at multiples of 64 bytes, since torch maps them in place.
void write_zip(const std::filesystem::path& path, const std::vector<ZipEntry>& entries);

}  // namespace weft::hub
