// Files by descriptor, with errors that name them.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/counts.h"

namespace weft {

class InputFile {
 public:
  explicit InputFile(std::filesystem::path path);
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;
  ~InputFile();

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
  int descriptor_ = -1;
  int64_t size_ = 0;
};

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
  int descriptor_ = -1;
  bool named_ = false;
  int64_t flushed_ = 0;
  std::string buffer_;
};

/// Creates a folder and those above it. Those that it created go with the object if they are empty.
class NewFolders {
 public:
  /// `cure` ends the refusal if the folder cannot be written.
  explicit NewFolders(const std::filesystem::path& folder, std::string_view cure = "");
  NewFolders(const NewFolders&) = delete;
  NewFolders& operator=(const NewFolders&) = delete;
  ~NewFolders() { remove_empty(); }

  bool created_any() const { return !created_.empty(); }

 private:
  void remove_empty() const;

  std::vector<std::filesystem::path> created_;  ///< The innermost first.
};

template <class T>
std::string_view bytes_of(const T* values, size_t count = 1) {
  return {reinterpret_cast<const char*>(values), count * sizeof(T)};
}

/// False also where the path cannot be looked at.
bool path_exists(const std::filesystem::path& path);

}  // namespace weft
