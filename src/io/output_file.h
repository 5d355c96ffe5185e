#pragma once

#include <cstdio>
#include <filesystem>
#include <memory>
#include <string_view>

namespace weft {

/// A file that is written from front to back. Any failure throws, with the path and the cause.
class OutputFile {
 public:
  enum class Mode { replace, append };

  OutputFile(std::filesystem::path path, Mode mode);

  void write(std::string_view bytes);
  /// Lets readers see what was written.
  void flush();
  /// Waits until it is on disk.
  void sync();

 private:
  struct Close {
    void operator()(std::FILE* file) const { std::fclose(file); }
  };

  void check(bool succeeded) const;

  std::filesystem::path path_;
  std::unique_ptr<std::FILE, Close> file_;
};

}  // namespace weft
