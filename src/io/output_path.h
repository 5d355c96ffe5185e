// The rule for every path that a command writes: weft destroys nothing that it did not write for
// the same purpose. All checks follow symbolic links. `name` is the key, option or operand that
// gave the path, for messages.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string_view>
#include <vector>

namespace weft {

/// Whether `path` is `folder` or lies below it.
bool lies_in(const std::filesystem::path& path, const std::filesystem::path& folder);

/// Whether the folder has a run's checkpoints or metrics.
bool is_run_folder(const std::filesystem::path& folder);

/// Whether a run in `run_dir` may write, replace or remove `path`.
bool belongs_to_run(const std::filesystem::path& path, const std::filesystem::path& run_dir);

/// Refuses a path that is not a folder, or that lies in a run's checkpoint, where it would be
/// pruned or be taken for a part of the checkpoint. The folder need not exist.
void check_output_folder(const std::filesystem::path& folder, std::string_view name);

/// Like check_output_folder(), for a folder that receives a model. It may not be a run's folder,
/// and none of the `replaced` files may be one of the `inputs`.
void check_model_output(const std::filesystem::path& folder,
                        const std::vector<std::filesystem::path>& replaced,
                        const std::vector<std::filesystem::path>& inputs);

/// Whether `file` is a regular file that has `mark` among its first `bytes`.
bool has_mark(const std::filesystem::path& file, std::string_view mark, int64_t bytes);

/// Refuses to replace anything but an empty file, or one that `is_of_kind` says is a `kind`.
void check_output_file(const std::filesystem::path& file, std::string_view name,
                       std::string_view kind, bool is_of_kind);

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
