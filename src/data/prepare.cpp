#include "data/prepare.h"

#include "base/units.h"
#include "data/masking.h"
#include "data/source.h"
#include "io/new_folders.h"

namespace weft {

namespace fs = std::filesystem;

namespace {

/// How many ids of token files are checked at the start. The rest are checked as they are read.
constexpr int64_t checked_tokens = int64_t{1} << 23;

void check_kinds(const std::vector<SourcePaths>& sources, const DataOptions& options) {
  for (const SourcePaths& source : sources) {
    for (const SourceFile& file : source.files) {
      if (options.task == ModelTask::classify && file.kind != FileKind::json_lines) {
        refuse(
            "{} has no labels. model.task=classify needs a .jsonl file of \"text\" and \"label\" "
            "rows; to train on text, set model.task=causal or masked.",
            file.path.string());
      }
    }
  }
}

class Preparation {
 public:
  Preparation(const DataOptions& options, const PrepareOptions& how)
      : options_(options), how_(how), cache_(options) {}

  void prepare(const std::vector<SourcePaths>& paths, Tail tail) {
    if (paths.empty()) return;
    check_kinds(paths, options_);
    if (options_.task == ModelTask::masked) {
      [[maybe_unused]] const Masking check(options_, cache_.tokenizer(),
                                           DrawPurpose::training_mask);
    }
    for (const SourcePaths& source : paths) {
      for (const FileGroup files : group_files(source)) {
        heed_stop();
        if (files[0].is_text() && !cache_.find(files)) tokenise(files);
      }
    }
    for (const Source& source : open_sources(paths, options_, tail, cache_)) {
      source.check_ids(checked_tokens / std::ssize(paths));
    }
  }

  /// Removes the cache files if their folder is new. In an older folder they serve the next
  /// attempt.
  void undo() {
    if (!folders_ || !folders_->created_any()) return;
    std::error_code ignored;
    for (const fs::path& file : made_files_) fs::remove(file, ignored);
  }

 private:
  void heed_stop() const {
    if (!how_.should_stop || !how_.should_stop()) return;
    throw Error(ExitCode::stopped_early,
                "stopped while the data was being prepared. The same command goes on from here.");
  }

  void tokenise(FileGroup files) {
    const std::string& note = cache_.tokenizer().note();
    if (how_.log && made_files_.empty() && !note.empty()) how_.log("note: " + note);
    expect(!options_.cache_folder.empty(), "a folder for tokenised text");
    if (!folders_) {
      folders_.emplace(options_.cache_folder, "Set data.cache to a folder for tokenised text.");
    }
    if (how_.log) {
      int64_t bytes = 0;
      for (const SourceFile& file : files) bytes += File(file.path).size();
      how_.log(fmt::format("tokenising {} ({})", name_of(files), format_bytes(bytes)));
    }
    made_files_.push_back(cache_.build(files, how_.threads, [this] { heed_stop(); }));
  }

  const DataOptions& options_;
  const PrepareOptions& how_;
  TextCache cache_;
  std::vector<fs::path> made_files_;
  std::optional<NewFolders> folders_;
};

}  // namespace

void prepare_data(const DataOptions& options, const PrepareOptions& how) {
  std::vector<SourcePaths> train;
  if (how.train) train = training_sources(options);
  const std::vector<SourcePaths> valid = validation_sources(options);
  Preparation preparation(options, how);
  try {
    preparation.prepare(train, Tail::dropped);
    preparation.prepare(valid, Tail::kept);
  } catch (const Error& error) {
    if (error.code() == ExitCode::bad_input) preparation.undo();
    throw;
  }
}

}  // namespace weft
