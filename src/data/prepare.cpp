#include "data/prepare.h"

#include <algorithm>

#include "data/cache_builder.h"
#include "data/source.h"

namespace weft {
namespace {

/// How many ids of token files are checked at the start. The rest are checked as they are read.
constexpr int64_t checked_tokens = int64_t{1} << 23;

/// Refuses what the task cannot use before any time goes into tokenising.
void check_task(const SourcePaths& source, const DataOptions& options, TextCache& cache) {
  if (options.task == ModelTask::masked) {
    [[maybe_unused]] const Masking check(options, cache.tokenizer(), DrawPurpose::training_mask);
  }
  for (const SourceFile& file : source.files) {
    if (file.has_rows()) continue;
    if (options.pairs) {
      refuse(
          "{} has no pairs. model.task=preference needs rows of \"prompt\", \"chosen\" and "
          "\"rejected\"; to train on text, set model.task=causal.",
          file.path.string());
    }
    if (options.task != ModelTask::classify) continue;
    refuse(
        "{} has no labels. model.task=classify needs a file of \"text\" and \"label\" "
        "rows; to train on text, set model.task=causal or masked.",
        file.path.string());
  }
}

/// Returns the counts of all the sources' rows.
RowCounts check_sources(const std::vector<SourcePaths>& paths, const DataOptions& options,
                        Split split, TextCache& cache) {
  RowCounts counts;
  for (const Source& source : open_sources(paths, options, split, cache)) {
    source.check_ids(checked_tokens / std::ssize(paths));
    counts += source.counts();
  }
  return counts;
}

/// After a misspelt name, the field that has the role's own name would be used in silence.
void refuse_unused_fields(const DataOptions& options, const RowCounts& counts) {
  for (size_t entry = 0; entry < options.fields.size(); ++entry) {
    if (((counts.used_entries >> entry) & 1) != 0) continue;
    refuse("data.field = {}: no row of any source has that field. Correct or remove the entry.",
           options.fields[entry]);
  }
}

bool holds_samples(const SourcePaths& source, const DataOptions& options) {
  const SourceFile& file = source.files[0];
  std::error_code ignored;
  if (!file.has_rows() || !std::filesystem::is_regular_file(file.path, ignored)) return false;
  const std::optional<Row> row = require_content(file, RowParser(options.fields));
  return row && row->shape != RowShape::text;
}

}  // namespace

Packing foresee_packing(const DataOptions& options, bool for_training) {
  if (options.task != ModelTask::causal) return {};
  try {
    const auto found = parse_found_sources(describe_found_sources(options, for_training));
    const auto packs = [&](const SourcePaths& source) { return holds_samples(source, options); };
    return {for_training && std::ranges::any_of(found->train, packs),
            std::ranges::any_of(found->valid, packs)};
  } catch (const Error&) {
    return {};
  }
}

void prepare_data(const DataOptions& options, const PrepareOptions& how) {
  TextCache cache(options);
  std::vector<SourcePaths> training;
  std::vector<SourcePaths> validation;
  std::vector<FileGroup> texts;
  bool has_rows = false;
  how.agree([&] {
    if (how.train) training = training_sources(options);
    validation = validation_sources(options);
    for (const auto* sources : {&training, &validation}) {
      for (const SourcePaths& source : *sources) {
        if (how.rank == 0) check_task(source, options, cache);
        for (const FileGroup files : group_files(source)) {
          if (files[0].is_text()) texts.push_back(files);
          has_rows = has_rows || files[0].has_rows();
        }
      }
    }
    if (how.rank == 0 && !texts.empty() && !cache.tokenizer().note().empty()) {
      how.log("note: " + cache.tokenizer().note());
    }
  });
  CacheBuilder builder(options, how, cache);
  try {
    builder.build(texts);
    how.agree([&] {
      if (how.rank != 0) return;
      RowCounts counts = check_sources(training, options, Split::train, cache);
      counts += check_sources(validation, options, Split::valid, cache);
      if (how.train && has_rows) refuse_unused_fields(options, counts);
    });
  } catch (const Error& error) {
    if (error.code() == ExitCode::bad_input) builder.remove_new_cache();
    throw;
  }
}

}  // namespace weft
