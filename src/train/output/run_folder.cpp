#include "train/output/run_folder.h"

#include <vector>

#include "checkpoint/damaged.h"
#include "checkpoint/folders.h"
#include "checkpoint/reader.h"
#include "io/atomic_file.h"
#include "io/output_path.h"
#include "train/format_1_run.h"
#include "train/output/metrics.h"

namespace weft {
namespace {

namespace fs = std::filesystem;

/// Lists the metrics and event files of an earlier run that left no checkpoint. metrics.jsonl is
/// moved last, so that a start after a kill still finds the other files.
std::vector<fs::path> curves_without_checkpoint(const fs::path& run_dir) {
  const fs::path metrics = run_dir / metrics_file_name;
  std::error_code ignored;
  if (!path_exists(metrics) || fs::file_size(metrics, ignored) == 0) return {};
  if (!list_checkpoints(run_dir).empty()) return {};
  std::vector<fs::path> files;
  for (const fs::path& file : fs::directory_iterator(run_dir)) {
    const bool is_events = file.extension() == ".weft" && belongs_to_run(file, run_dir);
    if (is_events || file.filename() == dropped_metrics_file_name) files.push_back(file);
  }
  files.push_back(metrics);
  return files;
}

fs::path new_earlier_run(const fs::path& run_dir) {
  for (int64_t number = 1;; ++number) {
    fs::path folder = run_dir / "earlier-runs" / std::to_string(number);
    if (name_is_taken(folder)) continue;
    create_folder(folder);
    return folder;
  }
}

}  // namespace

void check_run_folder(const Settings& settings) {
  const fs::path& dir = settings.run.dir;
  check_output_folder(dir, "run.dir");
  if (path_exists(dir / "index.h5")) {
    refuse("run.dir is {}, which is itself a checkpoint. Choose another folder", dir.string());
  }
  // After the first save, commands would take the folder for the run and no longer for the model.
  if (path_exists(dir / "config.json") && list_checkpoints(dir).empty()) {
    refuse(
        "run.dir is {}, which is a model's folder: it has a config.json. Choose another, such as "
        "{}",
        dir.string(), (dir / "run").string());
  }
  const auto check_input = [&](const char* key, const fs::path& path) {
    if (path.empty()) return;
    const bool is_the_run =
        lies_in(path, dir) && lies_in(dir, path) && !path_exists(dir / "config.json");
    if (!is_the_run && !belongs_to_run(path, dir)) return;
    refuse("{} is {}, which the run in run.dir would replace or prune. Choose another run.dir", key,
           path.string());
  };
  check_input("model.path", settings.model.path);
  check_input("data.continue-from", settings.data.continue_from);
}

fs::path saved_deck_path(const fs::path& run_dir) {
  const fs::path usual = run_dir / "deck.ini";
  const fs::path other = run_dir / "deck-in-effect.ini";
  return name_is_taken(other) || (name_is_taken(usual) && !is_saved_deck(usual)) ? other : usual;
}

fs::path claim_run_folder(const fs::path& run_dir, const std::string& deck,
                          const std::string& resumed_deck) {
  const fs::path path = saved_deck_path(run_dir);
  std::string old_deck;
  if (path_exists(path)) old_deck = File(path).read_up_to(File(path).size());
  const std::vector<fs::path> curves = curves_without_checkpoint(run_dir);
  fs::path earlier;
  if (!curves.empty() || !(old_deck.empty() || old_deck == deck || old_deck == resumed_deck)) {
    earlier = new_earlier_run(run_dir);
    // The deck is copied and not moved, since the same command may have to read it again.
    if (!old_deck.empty()) write_atomically(earlier / "deck.ini", old_deck);
    for (const fs::path& file : curves) rename_path(file, earlier / file.filename());
  }
  write_atomically(path, deck);
  return earlier;
}

void refuse_shared_checkpoints(const fs::path& run_dir) {
  const fs::path link = run_dir / "checkpoints";
  std::error_code ignored;
  if (!fs::is_symlink(link, ignored)) return;
  std::vector<fs::path> owners = {fs::canonical(link, ignored).parent_path()};
  for (const auto& [step, folder] : list_checkpoints(run_dir)) {
    try {
      CheckpointState saved = Checkpoint(folder).state();
      owners.emplace_back(saved.format_version == 1 ? former_value(saved, "run.dir")
                                                    : saved.records[run_folder_record]);
      break;
    } catch (const DamagedCheckpoint&) {
      continue;
    }
  }
  for (const fs::path& owner : owners) {
    if (owner.empty() || !path_exists(owner / metrics_file_name)) continue;
    if (!fs::equivalent(owner / "checkpoints", link, ignored)) continue;
    if (fs::equivalent(owner, run_dir, ignored)) continue;
    refuse(
        "{} is a link to the checkpoints of the run in {}, which this one would prune. Copy the "
        "run with `cp -rL`, or branch from it with run.from and a new run.dir",
        link.string(), owner.string());
  }
}

}  // namespace weft
