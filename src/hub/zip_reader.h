#pragma once

#include <memory>
#include <optional>
#include <span>

#include "io/file.h"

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

  explicit ZipReader(const File& file);

  std::string first_name() const;
  /// Refuses an entry that is compressed or encrypted.
  std::optional<Entry> find(const std::string& name) const;
  void read(int64_t entry, int64_t offset, std::span<char> out);
  /// Refuses `name` if the entry's CRC is wrong. A CRC of 0 passes, since torch may leave it unset.
  void verify(int64_t entry, const std::string& name);

 private:
  std::filesystem::path path_;
  int64_t file_bytes_ = 0;
  std::unique_ptr<zip, void (*)(zip*)> archive_;
  std::unique_ptr<zip_file, int (*)(zip_file*)> open_entry_;
  int64_t open_index_ = -1;
};

}  // namespace weft::hub
