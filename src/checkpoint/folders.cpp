#include "checkpoint/folders.h"

#include <algorithm>
#include <charconv>
#include <chrono>
#include <thread>

#include "checkpoint/layout.h"
#include "checkpoint/linked_files.h"
#include "checkpoint/retention.h"
#include "io/file.h"
#include "io/shared_storage.h"

namespace weft {

namespace fs = std::filesystem;

namespace {

constexpr const char* checkpoints_name = "checkpoints";
constexpr std::string_view step_prefix = "step-";
constexpr std::string_view unpublished_prefix = ".unpublished-";
constexpr std::string_view damaged_prefix = "damaged-";
constexpr const char* keep_marker = "keep";

/// Only a folder that does not exist counts as empty: any other error could hide a checkpoint.
std::vector<fs::path> entries_of(const fs::path& folder, std::string_view prefix = {}) {
  constexpr int attempts = 4;
  for (int attempt = 1;; ++attempt) {
    refresh_names(folder);
    std::vector<fs::path> entries;
    std::error_code error;
    fs::directory_iterator entry(folder, error);
    for (; !error && entry != fs::directory_iterator(); entry.increment(error)) {
      if (entry->path().filename().string().starts_with(prefix)) entries.push_back(entry->path());
    }
    if (error == std::errc::permission_denied) throw FileError("list", folder, EACCES);
    if (!error || !name_is_taken(folder)) return entries;
    if (error == std::errc::not_a_directory || !path_exists(folder)) {
      throw FileError("list", folder, error.value());
    }
    if (attempt == attempts) {
      report_lost("cannot list {}: {}. Run the same command again when the file system is back.",
                  folder.string(), error.message());
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(300) * attempt);
  }
}

/// NFS grants an exclusive lock only on a file that is open for writing. Other file systems grant
/// it on a write-protected one too.
std::optional<File> open_to_lock(const fs::path& index) {
  for (const File::Mode mode : {File::Mode::write, File::Mode::read}) {
    try {
      return File(index, mode);
    } catch (const FileError&) {
      continue;
    }
  }
  return std::nullopt;
}

/// Returns an unused path beside `folder`, whose name starts with `prefix`.
fs::path unused_name(std::string_view prefix, const fs::path& folder) {
  const std::string name = fmt::format("{}{}", prefix, folder.filename().string());
  fs::path target = folder.parent_path() / name;
  for (int copy = 2; name_is_taken(target); ++copy) {
    target.replace_filename(fmt::format("{}-{}", name, copy));
  }
  return target;
}

/// Moves what the user has put into a checkpoint, such as scores or an export, out of it. Returns
/// false if something cannot be moved, such as a write-protected folder.
bool rescue_other_files(const fs::path& folder) {
  const fs::path target = unused_name("files-of-", folder);
  std::error_code error;
  for (const fs::path& file : entries_of(folder)) {
    const std::string name = file.filename();
    const bool is_shard = name.starts_with("shard-") && name.ends_with(".h5");
    if (is_shard || checkpoint::is_linked_file_name(name) || name == checkpoint::index_name ||
        name.starts_with(".nfs"))
      continue;
    create_folder(target);
    fs::rename(file, target / name, error);
    if (error) {
      fs::remove(target, error);  // This removes only an empty folder.
      return false;
    }
  }
  return true;
}

bool is_protected_from_pruning(const fs::path& folder) {
  std::error_code ignored;
  const fs::perms rights = fs::symlink_status(folder, ignored).permissions();
  return (rights & fs::perms::owner_write) == fs::perms::none ||
         name_is_taken(folder / keep_marker);
}

/// Renames a checkpoint so that clear_leftovers() removes it, unless it is protected or is being
/// read. Renaming first means that a kill cannot leave half a checkpoint under its own name.
void retire(const fs::path& folder) {
  refresh_names(folder);
  if (is_protected_from_pruning(folder)) return;
  const std::optional<File> index = open_to_lock(folder / checkpoint::index_name);
  if (index && !try_lock(*index, LockKind::exclusive)) return;
  std::error_code ignored;
  if (fs::is_directory(fs::symlink_status(folder, ignored)) && !rescue_other_files(folder)) return;
  rename_path(folder, unpublished_name(folder));
}

}  // namespace

fs::path checkpoint_folder(const fs::path& run_dir, int64_t step) {
  return run_dir / checkpoints_name / fmt::format("{}{:08}", step_prefix, step);
}

std::vector<PublishedCheckpoint> list_checkpoints(const fs::path& run_dir) {
  std::vector<PublishedCheckpoint> found;
  for (const fs::path& folder : entries_of(run_dir / checkpoints_name, step_prefix)) {
    const std::string name = folder.filename();
    int64_t step = 0;
    std::from_chars(name.data() + step_prefix.size(), name.data() + name.size(), step);
    // A folder that a user has named, such as step-00000100.copy, is neither resumed from nor
    // pruned.
    if (step >= 0 && folder == checkpoint_folder(run_dir, step)) found.push_back({step, folder});
  }
  std::sort(found.begin(), found.end(), [](auto& a, auto& b) { return a.step > b.step; });
  return found;
}

std::optional<fs::path> locate_checkpoint(const fs::path& path) {
  refresh_names(path);
  if (name_is_taken(path / checkpoint::index_name) ||
      name_is_taken(path / checkpoint::shard_name(0))) {
    return path;
  }
  const std::vector<PublishedCheckpoint> found = list_checkpoints(path);
  if (!found.empty()) return found.front().folder;
  const bool is_run = name_is_taken(path / checkpoints_name) || name_is_taken(path / "deck.ini");
  if (is_run && !name_is_taken(path / "config.json")) {
    refuse("the run in {} has no checkpoint", path.string());
  }
  return std::nullopt;
}

fs::path unpublished_name(const fs::path& folder) {
  return folder.parent_path() / fmt::format("{}{}", unpublished_prefix, unique_token());
}

void publish(const fs::path& unpublished, const fs::path& folder) {
  for (const fs::path& file : entries_of(unpublished)) sync_path(file);
  sync_path(unpublished);
  rename_path(unpublished, folder);
  sync_path(folder / "..");
}

void protect_from_pruning(const fs::path& folder) {
  if (!is_protected_from_pruning(folder)) File(folder / keep_marker, File::Mode::create).sync();
}

void prune_checkpoints(const fs::path& run_dir, const CheckpointOptions& options,
                       const CheckpointState& newest) {
  for (const PublishedCheckpoint& old :
       expendable_checkpoints(list_checkpoints(run_dir), options, newest)) {
    retire(old.folder);
  }
  clear_leftovers(run_dir);
}

void clear_leftovers(const fs::path& run_dir) {
  for (const fs::path& folder : entries_of(run_dir / checkpoints_name, unpublished_prefix)) {
    // NFS cannot remove a file that a reader has open. The next save tries again.
    std::error_code ignored;
    fs::remove_all(folder, ignored);
  }
}

fs::path set_aside(const fs::path& folder) {
  fs::path target = unused_name(damaged_prefix, folder);
  rename_path(folder, target);
  return target;
}

bool has_set_aside(const fs::path& run_dir) {
  return !entries_of(run_dir / checkpoints_name, damaged_prefix).empty();
}

}  // namespace weft
