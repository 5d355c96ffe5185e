// Files with every system call checked, and errors that name the file.
//
// An open or a read that meets a transient error, such as EIO or ESTALE on a network file system,
// is retried for about three seconds. If it keeps failing, it throws ExitCode::lost and no
// FileError, so that no caller mistakes it for bad input or for damage.
#pragma once

#include <sys/stat.h>

#include <filesystem>
#include <string>
#include <string_view>

#include "base/counts.h"

namespace weft {

class FileError : public Error {
 public:
  /// The message is "cannot ACTION PATH: " and then the errno `number` in words.
  FileError(std::string_view action, const std::filesystem::path& path, int number);
  FileError(ExitCode code, const std::string& message, int number)
      : Error(code, message), number_(number) {}

  int number() const { return number_; }

 private:
  int number_;
};

class File {
 public:
  enum class Mode {
    read,     ///< A regular file. A folder is EISDIR, and a pipe or a device is ESPIPE.
    stream,   ///< Like `read`, but pipes and devices are allowed. Use read_next().
    folder,   ///< A folder, opened to lock it or to sync it.
    write,    ///< A file that exists. This mode and the next two can also read.
    create,   ///< It keeps what the file already holds.
    unnamed,  ///< A new file without a name, in the folder `path`.
    append,   ///< It creates the file if need be. This mode and the next are for append().
    replace,  ///< It creates the file or empties it.
  };

  /// A path that cannot be opened for reading is bad input, and so is a Git LFS pointer.
  explicit File(std::filesystem::path path, Mode mode = Mode::read);
  File(File&& other) noexcept;
  File& operator=(File&&) = delete;
  ~File();

  const std::filesystem::path& path() const { return path_; }
  int descriptor() const { return descriptor_; }
  /// What fstat said when the file was opened.
  const struct stat& status() const { return status_; }
  /// A file that is open only for reading keeps the size that it was opened with.
  int64_t size() const;

  /// Throws a FileError with ENODATA if the file ends first.
  void read_at(int64_t offset, void* out, int64_t bytes) const;
  template <class T>
  T read_at(int64_t offset) const {
    T value{};
    read_at(offset, &value, sizeof value);
    return value;
  }
  /// The first bytes of the file, or all of a shorter one.
  std::string read_up_to(int64_t bytes) const;
  /// Reads on from the last such call. It returns less than `bytes` only at the end.
  int64_t read_next(void* out, int64_t bytes);

  void write(int64_t offset, std::string_view bytes);
  /// Writes after the last such call, without buffering.
  void append(std::string_view bytes);
  void resize(int64_t bytes);
  /// Allocates the disk space, if the file system can do so without writing every block.
  void reserve(int64_t bytes);
  /// Lets the disk work on a range while the caller prepares the next.
  void start_writeback(int64_t offset, int64_t bytes);
  /// Waits until what was written is on disk.
  void sync();

 private:
  friend class AtomicFile;

  int64_t read_some(int64_t offset, void* out, int64_t bytes) const;
  void reopen() const;

  std::filesystem::path path_;
  Mode mode_;
  int descriptor_ = -1;
  struct stat status_ {};
  int64_t position_ = 0;
};

template <class T>
std::string_view bytes_of(const T* values, size_t count = 1) {
  return {reinterpret_cast<const char*>(values), count * sizeof(T)};
}

/// Also returns false if the user has no permission to examine the path.
bool path_exists(const std::filesystem::path& path);
/// Like path_exists(), but a broken link counts as existing.
bool name_is_taken(const std::filesystem::path& path);

void create_folder(const std::filesystem::path& folder);
void rename_path(const std::filesystem::path& from, const std::filesystem::path& to);
/// Waits until a file, or a folder's list of names, is on disk.
void sync_path(const std::filesystem::path& path);
/// 16 hexadecimal digits that no other call or job will get.
std::string unique_token();

}  // namespace weft
