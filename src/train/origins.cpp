#include "train/origins.h"

#include <array>
#include <nlohmann/json.hpp>

#include "checkpoint/folders.h"
#include "checkpoint/open_model.h"
#include "checkpoint/reader.h"
#include "deck/keys.h"
#include "io/atomic_file.h"
#include "io/json_file.h"
#include "train/format_1_run.h"
#include "train/setup.h"

namespace weft {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Origin, name, content, run, step)

namespace {

namespace fs = std::filesystem;

constexpr std::array origin_keys = {"model.path", "data.continue-from", "run.from"};
constexpr const char* origins_record = "origins";
constexpr const char* run_id_record = "run id";
constexpr const char* pin_name = ".origins";

fs::path path_in(const Settings& deck, const std::string& key) {
  const std::vector<std::string> values = find_key(key).write(deck);
  return values.empty() ? "" : values[0];
}

std::map<std::string, Origin> parse_origins(const std::string& text, const std::string& name) {
  try {
    return parse_json(text, name).get<std::map<std::string, Origin>>();
  } catch (const nlohmann::json::exception& error) {
    refuse("{} is damaged: {}", name, error.what());
  }
}

/// An id is a hash of what the run started with, so it is the same in every copy of the run.
std::string new_run_id(ResultSettings settings, const std::string& origins) {
  settings.erase(learning_rate_key);
  Digest digest;
  for (const auto& [key, value] : settings) digest.add(value);
  digest.add(origins);
  return digest.text();
}

std::string run_id_of(const CheckpointState& state) {
  const auto record = state.records.find(run_id_record);
  return record != state.records.end() ? record->second : new_run_id(state.settings, "");
}

Origin origin_of(const Checkpoint& checkpoint) {
  return {.content = checkpoint.fingerprint(),
          .run = run_id_of(checkpoint.state()),
          .step = checkpoint.state().step};
}

/// A run folder goes on standing for the `expected` checkpoint while its run trains on, even after
/// it has pruned that one.
Origin origin_in(const fs::path& path, const Checkpoint& newest, const Origin& expected) {
  Origin origin = origin_of(newest);
  if (newest.folder() == path || origin.step <= expected.step) return origin;
  const auto earlier = open_checkpoint(checkpoint_folder(path, expected.step));
  if (earlier) return origin_of(*earlier);
  return origin.run == expected.run ? expected : origin;
}

std::string describe(const Origin& origin) {
  if (origin.content.empty()) return origin.name;
  if (origin.run.empty()) return fmt::format("{} (weights {})", origin.name, origin.content);
  return fmt::format("{} (step {}, weights {})", origin.name, origin.step, origin.content);
}

}  // namespace

std::string last_name(const fs::path& path) {
  return (path.has_filename() ? path : path.parent_path()).filename();
}

fs::path Origins::resolve(const std::string& key) {
  const fs::path path = path_in(deck_, key);
  const fs::path newest = chosen_.emplace_back(choose_model(world_, path)).path;
  return world_.broadcast(agreed(world_, [&]() -> std::string {
    if (world_.rank() != 0 || newest == path) return path;
    const fs::path file = deck_.run.dir / pin_name;
    const Origin pinned =
        path_exists(file) ? parse_origins(read_text_file(file), file)[key] : Origin{};
    if (pinned.run.empty() || pinned.run != origin_of(Checkpoint(newest)).run) return newest;
    const fs::path folder = checkpoint_folder(path, pinned.step);
    if (!path_exists(folder) || Checkpoint(folder).fingerprint() != pinned.content) {
      refuse(
          "the run in {} began from {}, which has since been pruned or replaced. Choose a new "
          "run.dir, or start again from the newest with --{}={}",
          deck_.run.dir.string(), folder.string(), key, newest.string());
    }
    if (folder != newest) {
      say(world_, fmt::format("note: {} stands for {}, as on this run's first start.", key,
                              folder.string()));
    }
    return folder;
  }));
}

void Origins::add(const std::string& key, const fs::path& path) {
  origins_[key] = identify(path);
  origins_[key].name = last_name(path_in(deck_, key));
}

Origin Origins::identify(const fs::path& path, const Origin& expected) {
  Origin origin;
  std::vector<fs::path> files;
  const FileHashes hashes = hasher_.hash([&] {
    try {
      if (std::error_code ignored; fs::is_regular_file(path, ignored)) {
        origin.content = "random";
      } else if (const auto newest = path.empty() ? nullptr : open_checkpoint(path)) {
        origin = origin_in(path, *newest, expected);
      } else {
        files = open_model(path, deck_.model.variant).weight_files;
      }
    } catch (const Error& error) {
      // A run does not need its origin, so one that is deleted or broken, even in part, is gone.
      if (error.code() != ExitCode::bad_input) throw;
    }
    return files;
  });
  Digest digest;
  for (const fs::path& file : files) digest.add(hash_file(file, hashes));
  if (!files.empty()) origin.content = digest.text();
  origin.name = last_name(path);
  return origin;
}

void Origins::inherit(const CheckpointState& saved, const fs::path& folder, bool is_branch) {
  if (saved.records.contains(origins_record)) {
    origins_ =
        agreed(world_, [&] { return parse_origins(saved.records.at(origins_record), folder); });
  }
  for (const std::string key : origin_keys) {
    if (key == "run.from" && is_branch) {
      add(key, folder);
      continue;
    }
    // Format 1 recorded only paths, so what lies there now has to be taken for the origin.
    if (saved.format_version == 1) {
      const fs::path former =
          agreed(world_, [&] { return former_path(saved, folder, key, path_in(deck_, key)); });
      if (!former.empty()) origins_[key] = identify(former);
    }
    confirm(key);
  }
  if (!is_branch) run_ = run_id_of(saved);
}

void Origins::confirm(const std::string& key) {
  const fs::path path = path_in(deck_, key);
  if (path.empty()) return;
  Origin& before = origins_[key];
  const Origin now = identify(path, before);
  world_.agree([&] {
    if (world_.rank() != 0) return;
    const bool is_unknown = before.content.empty() || now.content.empty();
    if (is_unknown ? before.name != now.name : before.content != now.content) {
      refuse(
          "{0} is not what the checkpoint's run began from, and a resume would ignore it.\n"
          "  {0} then: {1}\n  {0} now:  {2}\n"
          "To start from {3}, choose a new run.dir{4}. To go on with the run, undo the change.",
          key, before.name.empty() ? "not set" : describe(before), describe(now), path.string(),
          key != "run.from" && !deck_.run.from.empty() ? " and leave out run.from" : "");
    }
    if (!now.content.empty()) {
      before = now;
    } else if (key == "model.path") {
      say(world_, fmt::format("note: {} holds no model that can be read. The checkpoint has all "
                              "that the run needs.",
                              path.string()));
    }
  });
}

bool Origins::is_unchanged(const std::string& key, const fs::path& path) {
  const std::string content = path.empty() ? "" : identify(path).content;
  return world_.any(world_.rank() == 0 && !content.empty() && content == origins_[key].content);
}

fs::path Origins::locate(const std::string& key) {
  const fs::path path = path_in(deck_, key);
  fs::path step = world_.broadcast(checkpoint_folder(path, origins_[key].step));
  if (!path.empty() && is_unchanged(key, step)) return step;
  return is_unchanged(key, path) ? fs::path(chosen_.emplace_back(choose_model(world_, path)).path)
                                 : "";
}

void Origins::record_in(CheckpointState& state) const {
  const std::string& origins = state.records[origins_record] = json_file_text(origins_);
  state.records[run_id_record] = run_.empty() ? new_run_id(state.settings, origins) : run_;
}

void Origins::pin() const {
  const auto is_checkpoint = [](const auto& entry) { return !entry.second.run.empty(); };
  if (!run_.empty() || std::ranges::none_of(origins_, is_checkpoint)) return;
  write_atomically(deck_.run.dir / pin_name, json_file_text(origins_));
}

}  // namespace weft
