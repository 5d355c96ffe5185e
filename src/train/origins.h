// What a run came from. model.path, run.from and data.continue-from act only on a run's first
// start, so the run records what each of them named, by content. A later start may name the same
// thing anywhere, or find it gone, but it is refused if a key names something else.
#pragma once

#include "checkpoint/resume.h"
#include "deck/settings.h"
#include "train/file_hasher.h"

namespace weft {

struct Origin {
  std::string name;     ///< The last part of the path. It decides only if a content is unknown.
  std::string content;  ///< A hash of the weights, or "random". It is empty if they are gone.
  std::string run;      ///< For a checkpoint, the id of its run.
  int64_t step = 0;
};

/// All functions are collective, but for the last three. Only rank 0 looks at the origins.
class Origins {
 public:
  /// Keeps references to its arguments.
  Origins(World& world, const Settings& deck, FileHasher& hasher)
      : world_(world), deck_(deck), hasher_(hasher) {}

  /// For a run without a checkpoint of its own, returns what the path of `key` stands for. A run
  /// folder stands for the checkpoint that an earlier start has pinned, and else for its newest.
  std::filesystem::path resolve(const std::string& key);
  /// Records the content at a path that resolve() has returned.
  void add(const std::string& key, const std::filesystem::path& path);

  /// Takes over the origins of the checkpoint in `folder`, and refuses a deck that names others. A
  /// branch gets that checkpoint as the origin of run.from.
  void inherit(const CheckpointState& saved, const std::filesystem::path& folder, bool is_branch);

  /// Records the origins and the run's id in a state that already has the run's settings.
  void record_in(CheckpointState& state) const;
  /// Writes the origins to the locked run folder, for a start that finds no checkpoint there yet.
  void pin() const;
  /// Lets other jobs prune the checkpoints that resolve() has chosen.
  void release() { chosen_.clear(); }

  const std::string& content_of(const std::string& key) { return origins_[key].content; }
  /// Collective. Returns the path that still holds what the key stood for at the run's first start,
  /// or an empty one.
  std::filesystem::path locate(const std::string& key);

 private:
  bool is_unchanged(const std::string& key, const std::filesystem::path& path);
  Origin identify(const std::filesystem::path& path, const Origin& expected = {});
  void confirm(const std::string& key);

  World& world_;
  const Settings& deck_;
  FileHasher& hasher_;
  std::vector<ChosenModel> chosen_;
  std::map<std::string, Origin> origins_;  ///< By deck key.
  std::string run_;                        ///< It is empty for a new run and for a new branch.
};

/// Returns the last part of a path, even if the path ends with a slash.
std::string last_name(const std::filesystem::path& path);

}  // namespace weft
