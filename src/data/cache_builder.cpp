#include "data/cache_builder.h"

#include <algorithm>
#include <set>
#include <sstream>

#include "base/units.h"
#include "io/shared_storage.h"

namespace weft {
namespace {

/// Larger groups get larger pieces, so that the cache's folder stays small.
constexpr int64_t most_pieces = 4096;
/// The ranks meet after each has done this many pieces, to learn of a refusal or a stop.
constexpr size_t pieces_in_round = 32;

}  // namespace

int64_t CacheBuilder::Target::pieces() const {
  return std::max<int64_t>(divide_up(starts.back(), piece_bytes), 1);
}

std::filesystem::path CacheBuilder::Target::piece_path(int64_t piece) const {
  return pieces() == 1 ? path.string() : fmt::format("{}.{}-{}", path.string(), piece_bytes, piece);
}

const CacheBuilder::Target& CacheBuilder::target_of(size_t group) {
  if (const auto known = targets_.find(group); known != targets_.end()) return known->second;
  const FileGroup files = groups_[group];
  Target target{std::make_shared<const RowFormat>(cache_.format_for(files)), {}, {0}};
  target.path = cache_.path_for(files, *target.format);
  for (const SourceFile& file : files) {
    target.starts.push_back(target.starts.back() + File(file.path).size());
  }
  target.piece_bytes = std::max(how_.piece_bytes, divide_up(target.starts.back(), most_pieces));
  return targets_[group] = std::move(target);
}

/// Returns the tasks as text for a broadcast. Only rank 0 looks, since ranks could see a folder
/// that another job is filling in different states.
std::string CacheBuilder::plan() {
  std::string tasks;
  std::set<std::filesystem::path> planned;
  for (size_t group = 0; group < groups_.size(); ++group) {
    heed_stop();
    if (cache_.find(groups_[group])) continue;
    const Target& target = target_of(group);
    if (!planned.insert(target.path).second) continue;
    expect(!options_.cache_folder.empty(), "a folder for tokenised text");
    if (!folders_) {
      folders_.emplace(options_.cache_folder, "Set data.cache to a folder for tokenised text.");
    }
    int64_t done = 0;
    for (int64_t piece = 0; piece < target.pieces(); ++piece) {
      if (open_cache(target.piece_path(piece), "", /*refreshes=*/false)) {
        ++done;
      } else {
        tasks += fmt::format("{} {} {}\n", group, piece, target.pieces());
      }
    }
    if (done == target.pieces()) tasks += fmt::format("{} -1 {}\n", group, target.pieces());
    how_.log(fmt::format(
        "tokenising {} ({}{})", name_of(groups_[group]), format_bytes(target.starts.back()),
        done == 0 ? "" : fmt::format(", of which {}% is done", 100 * done / target.pieces())));
  }
  return tasks;
}

void CacheBuilder::build(const std::vector<FileGroup>& groups) {
  groups_ = groups;
  std::string text;
  how_.agree([&] {
    if (how_.rank == 0) text = plan();
  });
  std::istringstream lines(how_.broadcast(text));
  std::vector<Task> tasks;
  for (Task task; lines >> task.group >> task.piece >> task.pieces;) tasks.push_back(task);

  std::optional<CorpusEncoder> encoder;
  for (std::span<const Task> rest = tasks; !rest.empty();) {
    const std::span<const Task> round =
        rest.first(std::min(rest.size(), pieces_in_round * how_.ranks));
    rest = rest.subspan(round.size());
    std::set<size_t> in_pieces;
    for (const Task& task : round) {
      if (task.pieces > 1) in_pieces.insert(task.group);
    }
    try {
      how_.agree([&] {
        if (!encoder) encoder.emplace(cache_.tokenizer(), how_.threads);
        tokenise(round, *encoder);
      });
      how_.agree([&] {
        int64_t turn = 0;
        for (const size_t group : in_pieces) {
          const bool is_complete = rest.empty() || rest[0].group != group;
          if (is_complete && turn++ % how_.ranks == how_.rank) join(group);
        }
      });
    } catch (const Error& error) {
      if (error.code() == ExitCode::bad_input && how_.rank == 0) {
        for (const size_t group : in_pieces) remove_pieces(group);
      }
      throw;
    }
  }
}

void CacheBuilder::tokenise(std::span<const Task> tasks, CorpusEncoder& encoder) {
  for (size_t index = how_.rank; index < tasks.size(); index += how_.ranks) {
    heed_stop();
    if (tasks[index].piece >= 0) add_piece(tasks[index], encoder);
  }
  encoder.finish();
}

void CacheBuilder::add_piece(const Task& task, CorpusEncoder& encoder) {
  const FileGroup files = groups_[task.group];
  const Target& target = target_of(task.group);
  if (!path_exists(options_.cache_folder)) refresh_names(options_.cache_folder);
  const auto writer = std::make_shared<CacheWriter>(target.piece_path(task.piece), *target.format,
                                                    target.format->token_type(cache_.tokenizer()));
  const int64_t from = task.piece * target.piece_bytes;
  const int64_t until = task.piece + 1 == task.pieces ? INT64_MAX : from + target.piece_bytes;
  for (size_t index = 0; index < files.size(); ++index) {
    const int64_t start = target.starts[index];
    const int64_t end = target.starts[index + 1];
    if (start >= until || (end <= from && start < from)) continue;
    // format_for() has looked into the first file.
    if (index > 0 && start >= from) require_content(files[index], target.format->parser);
    const ByteRange range{std::max<int64_t>(from - start, 0),
                          end <= until ? INT64_MAX : until - start};
    encoder.add(files[index], range, target.format, [this, writer](const EncodedChunk& chunk) {
      heed_stop();
      writer->append(chunk);
    });
  }
  encoder.then([this, writer, task] {
    if (task.pieces == 1) require_unchanged(task.group);
    writer->publish();
  });
}

void CacheBuilder::join(size_t group) {
  const Target& target = target_of(group);
  const std::string name = name_of(groups_[group]);
  require_unchanged(group);
  try {
    std::vector<CachedText> pieces;
    for (int64_t piece = 0; piece < target.pieces(); ++piece) {
      std::optional<CachedText> text = open_cache(target.piece_path(piece), name);
      if (!text) refuse_uncached(name, options_);
      pieces.push_back(std::move(*text));
    }
    join_caches(pieces, target.path, [this] { heed_stop(); });
  } catch (const Error&) {
    // Another job that shares the cache may have joined and removed the pieces first.
    if (!open_cache(target.path, name)) throw;
  }
  remove_pieces(group);
}

void CacheBuilder::remove_pieces(size_t group) {
  const Target& target = target_of(group);
  std::error_code ignored;
  for (int64_t piece = 0; piece < target.pieces(); ++piece) {
    std::filesystem::remove(target.piece_path(piece), ignored);
  }
}

void CacheBuilder::remove_new_cache() {
  // In a cache folder that was there before, the finished files serve the next attempt.
  if (!folders_ || !folders_->created_any()) return;
  std::error_code ignored;
  for (const auto& [group, target] : targets_) std::filesystem::remove(target.path, ignored);
}

/// The cache would otherwise hold the tokens of the new text under the key of the old one.
void CacheBuilder::require_unchanged(size_t group) const {
  for (const SourceFile& file : groups_[group]) {
    if (hash_file(file.path) == hash_file(file.path, options_.file_hashes)) continue;
    refuse("{} changed while it was being tokenised. Run the command again.", file.path.string());
  }
}

void CacheBuilder::heed_stop() const {
  if (!how_.should_stop || !how_.should_stop()) return;
  throw Error(ExitCode::stopped_early,
              "stopped while the data was being prepared. The same command goes on from here.");
}

}  // namespace weft
