#include "train/format_1_run.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/hash.h"
#include "data/position.h"
#include "data/source_paths.h"
#include "deck/deck_file.h"
#include "deck/values.h"
#include "io/file.h"
#include "io/json_file.h"

namespace weft {
namespace {

namespace fs = std::filesystem;

/// Whether `now` is `former`, or lies in the same place relative to the run's folder.
bool is_same_path(const CheckpointState& saved, const fs::path& folder, const fs::path& former,
                  const fs::path& now) {
  const fs::path run_dir = folder.parent_path().parent_path();
  return former == now || former.lexically_relative(former_value(saved, "run.dir")) ==
                              now.lexically_relative(run_dir);
}

/// Format 1 hashed a source's token files in full up to 8 MiB, and otherwise 16 blocks of each.
std::string sampled_fingerprint(const SourcePaths& source) {
  constexpr int64_t blocks = 16;
  constexpr int64_t block_bytes = 4096;
  const int64_t whole_up_to = (int64_t{8} << 20) / std::ssize(source.files);
  Digest digest;
  for (const SourceFile& entry : source.files) {
    const File file(entry.content());
    digest.add(file.size());
    const bool whole = file.size() <= std::max(whole_up_to, blocks * block_bytes);
    std::string block(whole ? file.size() : block_bytes, '\0');
    for (int64_t i = 0; i < (whole ? 1 : blocks); ++i) {
      file.read_at((file.size() - std::ssize(block)) * i / (blocks - 1), block.data(),
                   std::ssize(block));
      digest.add_bytes(block);
    }
  }
  return digest.text();
}

/// Whether the same files can give other tokens than they did. Text is tokenised by corrected
/// rules, and a glob now descends into folders and leaves out the files of data.valid.
bool follows_new_rules(const SourcePaths& source) {
  const auto depth = [](const fs::path& path) { return std::distance(path.begin(), path.end()); };
  return !source.left_out.empty() || std::ranges::any_of(source.files, [&](const SourceFile& file) {
    return file.is_text() || depth(file.path) != depth(source.name);
  });
}

int64_t former_global_batch(const CheckpointState& saved) {
  const auto batch = saved.settings.find("train.global-batch");
  return batch == saved.settings.end() ? 1 : parse_count(batch->second);
}

}  // namespace

std::string former_value(const CheckpointState& saved, const std::string& key) {
  for (const Assignment& line : parse_deck(saved.deck, "the checkpoint's deck")) {
    if (line.key == key) return line.value;
  }
  return "";
}

fs::path former_path(const CheckpointState& saved, const fs::path& folder, const std::string& key,
                     const fs::path& now) {
  fs::path former = former_value(saved, key);
  if (!former.empty())
    return !now.empty() && is_same_path(saved, folder, former, now) ? now : former;
  // A branch without model.path has only the last name of its parent's model.
  const auto name = saved.settings.find(key);
  return name == saved.settings.end() || name->second.empty() ? "" : folder / name->second;
}

std::vector<std::string> migrate_position(CheckpointState& saved, const fs::path& folder,
                                          const DataOptions& data, const TrainingStream& stream) {
  // The position itself shows its format, because weft upcycle copies it into a newer checkpoint.
  Mixture position = parse_position(saved.data_position, former_global_batch(saved));
  if (parse_json(saved.data_position, "the data position").contains("samples")) return {};

  std::vector<std::string> changes;
  const std::vector<SourcePaths> paths = training_sources(data);
  const std::vector<SourceSummary> sources = stream.sources();
  for (size_t i = 0; i < sources.size(); ++i) {
    const SourceSummary& now = sources[i];
    const bool has_text = std::ranges::any_of(paths[i].files, &SourceFile::is_text);
    const std::string fingerprint = has_text ? now.fingerprint : sampled_fingerprint(paths[i]);
    for (auto* list : {&position.sources, &position.resting}) {
      for (MixedSource& before : *list) {
        const bool has_new_tokens = before.fingerprint != fingerprint;
        if (has_new_tokens) {
          if (!follows_new_rules(paths[i]) || !is_same_path(saved, folder, before.name, now.name)) {
            continue;
          }
          changes.push_back(fmt::format(
              "{} is recognised by its path. Its tokens have changed: {} samples, and {} before",
              now.name, now.samples, before.samples));
        }
        // A source that the deck gives no weight is weighted by its size.
        if (has_new_tokens && !paths[i].weight &&
            before.weight == static_cast<double>(before.samples)) {
          before.weight = static_cast<double>(now.samples);
        }
        before.fingerprint = now.fingerprint;
      }
    }
  }
  saved.data_position = save_position(position);
  return changes;
}

int64_t former_last_step(const CheckpointState& saved, double epochs) {
  double samples = 0;
  for (const MixedSource& source : parse_position(saved.data_position, 1).sources) {
    if (source.weight > 0) samples += static_cast<double>(source.samples);
  }
  return static_cast<int64_t>(epochs * samples) / former_global_batch(saved);
}

}  // namespace weft
