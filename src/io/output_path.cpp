#include "io/output_path.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <string>
#include <system_error>

#include "io/file.h"

namespace weft {
namespace {

namespace fs = std::filesystem;

/// How the paths that a run writes begin, relative to its folder.
constexpr std::array run_prefixes = {"checkpoints/step-",    "checkpoints/damaged-",
                                     "metrics.jsonl",        "metrics-dropped.jsonl",
                                     "events.out.tfevents.", "deck.ini",
                                     "deck-in-effect.ini",   "earlier-runs/",
                                     "faulty-nodes",         "reference-scores.bin"};

/// The path with every link followed, as far as it exists.
fs::path real_path(const fs::path& path) {
  std::error_code error;
  const fs::path real = fs::weakly_canonical(fs::absolute(path), error);
  return error ? fs::absolute(path) : real;
}

bool is_run_checkpoint(const fs::path& folder) {
  const std::string name = folder.filename();
  constexpr size_t digits_start = std::string_view("step-").size();
  return name.starts_with("step-") && name.size() >= digits_start + 8 &&
         name.find_first_not_of("0123456789", digits_start) == std::string::npos &&
         (folder.parent_path().filename() == "checkpoints" || path_exists(folder / "index.h5"));
}

}  // namespace

bool lies_in(const fs::path& path, const fs::path& folder) {
  return !folder.empty() &&
         (real_path(path) / "").string().starts_with((real_path(folder) / "").string());
}

bool is_run_folder(const fs::path& folder) {
  std::error_code absent;
  for (const auto& entry : fs::directory_iterator(folder / "checkpoints", absent)) {
    if (is_run_checkpoint(entry.path())) return true;
  }
  return path_exists(folder / "metrics.jsonl");
}

bool belongs_to_run(const fs::path& path, const fs::path& run_dir) {
  const std::string real = real_path(path);
  return !run_dir.empty() && std::ranges::any_of(run_prefixes, [&](const char* prefix) {
    return real.starts_with(real_path(run_dir / prefix).string());
  });
}

void check_output_folder(const fs::path& folder, std::string_view name) {
  if (std::error_code ignored; name_is_taken(folder) && !fs::is_directory(folder, ignored)) {
    refuse("{} is not a folder. Choose another {}.", folder.string(), name);
  }
  for (fs::path above = real_path(folder); above.has_relative_path(); above = above.parent_path()) {
    if (!is_run_checkpoint(above)) continue;
    refuse("{} is a run's checkpoint, and nothing else may be written there. Choose another {}.",
           above.string(), name);
  }
}

void check_model_output(const fs::path& folder, const std::vector<fs::path>& replaced,
                        const std::vector<fs::path>& inputs) {
  check_output_folder(folder, "folder");
  if (is_run_folder(folder)) {
    refuse("{} is a run's folder. Give the model a folder of its own.", folder.string());
  }
  // Replacing a link leaves its target alone, so a link to an input may be replaced, unless the
  // input is being read through that link.
  for (const fs::path& input : inputs) {
    for (const fs::path& way : {input, real_path(input)}) {
      for (const fs::path& file : replaced) {
        std::error_code ignored;
        if (file.filename() == way.filename() &&
            fs::equivalent(folder, fs::absolute(way).parent_path(), ignored)) {
          refuse("{} is being read, and cannot be replaced. Choose another folder.", file.string());
        }
      }
    }
  }
}

bool has_mark(const fs::path& file, std::string_view mark, int64_t bytes) {
  if (std::error_code ignored; !fs::is_regular_file(file, ignored)) return false;
  return File(file).read_up_to(bytes).find(mark) != std::string::npos;
}

void check_output_file(const fs::path& file, std::string_view name, std::string_view kind,
                       bool is_of_kind) {
  check_output_folder(real_path(file).parent_path(), name);
  std::error_code ignored;
  if (!name_is_taken(file) || is_of_kind || fs::file_size(file, ignored) == 0) return;
  refuse("this would overwrite {}, which is not {}. Choose another {}, or remove it.",
         file.string(), kind, name);
}

NewFolders::NewFolders(const std::filesystem::path& folder, std::string_view cure) {
  std::error_code error;
  std::filesystem::path missing = std::filesystem::absolute(folder, error);
  for (; missing.has_relative_path() && !path_exists(missing); missing = missing.parent_path()) {
    created_.push_back(missing);
  }
  std::filesystem::create_directories(folder, error);
  if (!error && access(folder.c_str(), W_OK) != 0) error.assign(errno, std::generic_category());
  if (!error) return;
  remove_empty();
  refuse("cannot write in {}: {}.{}{}", folder.string(), error.message(), cure.empty() ? "" : " ",
         cure);
}

void NewFolders::remove_empty() const {
  for (const std::filesystem::path& folder : created_) rmdir(folder.c_str());
}

}  // namespace weft
