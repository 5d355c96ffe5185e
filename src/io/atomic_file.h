#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "io/descriptor.h"

namespace weft {

/// A file that appears under its name only when it is whole.
class AtomicFile {
 public:
  explicit AtomicFile(std::filesystem::path path);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  int64_t size() const { return flushed_ + std::ssize(buffer_); }
  void append(std::string_view bytes);
  void overwrite(int64_t offset, std::string_view bytes);
  void read_back(int64_t offset, void* out, int64_t bytes);
  /// Does all that can fail for lack of space.
  void seal();
  void publish();

 private:
  void flush();
  void write_at(int64_t offset, std::string_view bytes);
  [[noreturn]] void fail_to_write() const;

  std::filesystem::path path_;
  std::filesystem::path temporary_;
  Descriptor descriptor_;
  bool named_ = false;
  int64_t flushed_ = 0;
  std::string buffer_;
};

}  // namespace weft
