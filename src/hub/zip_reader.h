#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "base/counts.h"

struct zip;
struct zip_file;

namespace weft::hub {

/// Reads parts of the entries of an uncompressed zip archive.
class ZipReader {
 public:
  struct Entry {
    int64_t index = 0;
    int64_t size = 0;
  };

  explicit ZipReader(const std::filesystem::path& path);

  std::string first_name() const;
  /// Refuses an entry that is compressed or encrypted.
  std::optional<Entry> find(const std::string& name) const;
  void read(int64_t entry, int64_t offset, std::span<char> out);
  /// Reads the whole entry to check its CRC. A CRC of zero passes, since torch may leave it unset.
  bool matches_checksum(int64_t entry);

 private:
  struct Close {
    void operator()(zip* archive) const;
    void operator()(zip_file* entry) const;
  };

  std::filesystem::path path_;
  int64_t file_bytes_ = 0;
  std::unique_ptr<zip, Close> archive_;
  std::unique_ptr<zip_file, Close> open_entry_;
  int64_t open_index_ = -1;
};

}  // namespace weft::hub
