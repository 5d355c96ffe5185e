#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "io/file.h"

namespace weft {

/// A file that appears under its name only when publish() is called, and is then complete.
class AtomicFile {
 public:
  explicit AtomicFile(const std::filesystem::path& path);
  ~AtomicFile();

  int64_t size() const { return flushed_ + std::ssize(buffer_); }
  void append(std::string_view bytes);
  void overwrite(int64_t offset, std::string_view bytes);
  void read_back(int64_t offset, void* out, int64_t bytes);
  /// Flushes and syncs, so that a later publish() cannot fail for lack of space.
  void seal();
  void publish();

 private:
  File create();
  void flush();

  std::filesystem::path temporary_;
  bool named_ = false;
  File file_;
  int64_t flushed_ = 0;
  std::string buffer_;
};

inline void write_atomically(const std::filesystem::path& path, std::string_view bytes) {
  AtomicFile file(path);
  file.append(bytes);
  file.publish();
}

}  // namespace weft
