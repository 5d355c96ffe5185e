#pragma once

#include <filesystem>
#include <string_view>
#include <vector>

namespace weft {

/// Creates a folder and its parents. The destructor removes those of them that are still empty.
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

}  // namespace weft
