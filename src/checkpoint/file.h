// Files with every call checked. A full disk shows here, and not inside HDF5 or MPI.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "io/file.h"

namespace weft::checkpoint {

class FileError : public Error {
 public:
  FileError(std::string_view action, const std::filesystem::path& path, int number);
  int number() const { return number_; }  ///< errno

 private:
  int number_;
};

class File {
 public:
  enum class Mode { read, write, create };  ///< `create` keeps what a file already holds.

  File(std::filesystem::path path, Mode mode);

  int descriptor() const { return descriptor_.number(); }
  int64_t size() const;

  /// A file that ends too early is an input/output error.
  void read(int64_t offset, void* out, int64_t bytes) const;
  /// Stops at the end of the file.
  std::string read_up_to(int64_t bytes) const;

  void write(int64_t offset, std::string_view bytes);
  void resize(int64_t bytes);
  /// Takes the disk space, where the file system can do so without writing it all.
  void reserve(int64_t bytes);
  /// Lets the disk work on a range while the caller prepares the next.
  void start_writeback(int64_t offset, int64_t bytes);
  void sync();

 private:
  int64_t read_some(int64_t offset, void* out, int64_t bytes) const;

  std::filesystem::path path_;
  Descriptor descriptor_;
};

void create_folder(const std::filesystem::path& folder);
void rename_path(const std::filesystem::path& from, const std::filesystem::path& to);
/// 16 hexadecimal digits that no other call or job will get.
std::string unique_token();

}  // namespace weft::checkpoint
