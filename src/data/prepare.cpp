#include "data/prepare.h"

#include <utility>

#include "base/units.h"
#include "data/source.h"
#include "io/output_path.h"

namespace weft {

namespace fs = std::filesystem;

namespace {

/// How many ids of token files are checked at the start. The rest are checked as they are read.
constexpr int64_t checked_tokens = int64_t{1} << 23;

/// Refuses what the task cannot use before any time goes into tokenising.
void check_task(const SourcePaths& source, const DataOptions& options, TextCache& cache) {
  if (options.task == ModelTask::masked) {
    [[maybe_unused]] const Masking check(options, cache.tokenizer(), DrawPurpose::training_mask);
  }
  for (const SourceFile& file : source.files) {
    if (options.task != ModelTask::classify || file.kind == FileKind::json_lines) continue;
    refuse(
        "{} has no labels. model.task=classify needs a .jsonl file of \"text\" and \"label\" "
        "rows; to train on text, set model.task=causal or masked.",
        file.path.string());
  }
}

}  // namespace

void prepare_data(const DataOptions& options, const PrepareOptions& how) {
  TextCache cache(options);
  std::vector<fs::path> made_files;
  std::optional<NewFolders> folders;
  bool has_text = false;
  const auto heed_stop = [&] {
    if (!how.should_stop || !how.should_stop()) return;
    throw Error(ExitCode::stopped_early,
                "stopped while the data was being prepared. The same command goes on from here.");
  };
  const auto tokenise = [&](FileGroup files) {
    expect(!options.cache_folder.empty(), "a folder for tokenised text");
    if (!folders)
      folders.emplace(options.cache_folder, "Set data.cache to a folder for tokenised text.");
    int64_t bytes = 0;
    for (const SourceFile& file : files) bytes += File(file.path).size();
    how.log(fmt::format("tokenising {} ({})", name_of(files), format_bytes(bytes)));
    made_files.push_back(cache.build(files, heed_stop));
  };
  const auto prepare = [&](const std::vector<SourcePaths>& paths, Split split) {
    for (const SourcePaths& source : paths) check_task(source, options, cache);
    for (const SourcePaths& source : paths) {
      for (const FileGroup files : group_files(source)) {
        heed_stop();
        if (!files[0].is_text()) continue;
        if (!std::exchange(has_text, true) && !cache.tokenizer().note().empty()) {
          how.log("note: " + cache.tokenizer().note());
        }
        if (!cache.find(files)) tokenise(files);
      }
    }
    for (const Source& source : open_sources(paths, options, split, cache)) {
      source.check_ids(checked_tokens / std::ssize(paths));
    }
  };
  try {
    if (how.train) prepare(training_sources(options), Split::train);
    prepare(validation_sources(options), Split::valid);
  } catch (const Error& error) {
    // In a cache folder that was there before, the finished files serve the next attempt.
    if (error.code() != ExitCode::bad_input || !folders || !folders->created_any()) throw;
    std::error_code ignored;
    for (const fs::path& file : made_files) fs::remove(file, ignored);
    throw;
  }
}

}  // namespace weft
