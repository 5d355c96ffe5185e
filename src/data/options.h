#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "architecture/task.h"
#include "base/counts.h"
#include "data/batch_ramp.h"
#include "io/hash.h"
#include "tokenizer/files.h"

namespace weft {

/// The steps from `first` to `last` inclusive, counted from 1. The default range is empty.
struct StepRange {
  int64_t first = 0;
  int64_t last = -1;

  bool operator==(const StepRange&) const = default;
};

/// Training drops the tokens at the end of a stream that do not fill a sample, except under
/// DataOptions::takes_every_row. Validation keeps them, and draws its masks separately.
enum class Split { train, valid };

struct FoundSources;

/// The deck's data.* keys, and what the data needs to know of the run and the model.
struct DataOptions {
  /// Entries as the user wrote them, "[WEIGHT] PATH_OR_GLOB", after anchor_source().
  std::vector<std::string> train;
  std::vector<std::string> valid;
  double valid_fraction = 0;
  std::vector<std::string> fields;      ///< Entries of the form ROLE=NAME.
  std::filesystem::path chat_template;  ///< Empty: the tokenizer's.
  ScoredTurns score = ScoredTurns::assistant;
  std::string tokenizer;        ///< A folder, a tokenizer.json or "bytes". Empty: the model's.
  std::string eos;              ///< A token's text or id. Empty: the tokenizer's.
  int64_t sequence_length = 0;  ///< The caller replaces 0 with the model's default.
  bool shuffle = true;
  bool document_mask = false;
  /// Whether training keeps the tail of a stream of "text" rows, as a short sample. A run that
  /// begins with train.epochs does, and a run that takes up a data position does as that one did.
  bool takes_every_row = false;
  std::filesystem::path continue_from;  ///< The caller reads it, for TrainingStream::take_over().
  StepRange skip_steps;
  BatchRamp batch_ramp;
  double mask_rate = 0.15;
  /// data.cache: where tokenised text is kept, for all ranks to read. The caller replaces an empty
  /// one with run.dir/cache. It is created only if a source is text.
  std::filesystem::path cache_folder;
  std::optional<int> bare_token_bytes;  ///< data.token-type, as the size of an id.

  std::filesystem::path run_dir;  ///< What the run writes there is never taken for data.
  uint64_t seed = 0;
  int64_t vocabulary = 0;
  ModelTask task = ModelTask::causal;
  bool pairs = false;  ///< Whether samples are preference pairs. The task is then causal.
  std::vector<std::string> class_names;  ///< For classify: config.json's id2label, by id.
  /// A decoder's pad_token_id. As in transformers, it classifies by the last token that is another.
  int64_t pad_token = -1;
  TokenizerFiles model_tokenizer;  ///< May be empty. Parsed only if a source needs it.
  /// config.json's, for where `model_tokenizer` names no end token and the text needs one.
  std::optional<int32_t> model_end_token;
  /// A checkpoint's copy of the files of `tokenizer`, which is then used in their place.
  std::optional<TokenizerFiles> saved_tokenizer;
  /// A checkpoint's copy of `chat_template`, for when that file is gone.
  std::optional<std::string> saved_chat_template;
  std::string chat_date;  ///< The day on which the run began, for chat templates. Empty: today.
  /// The files of the entries. If it is null, they are looked for whenever they are needed.
  std::shared_ptr<const FoundSources> found;
  /// Hashes that the ranks have computed together. Any other file is read when its hash is needed.
  FileHashes file_hashes;

  /// Whether there is any data to validate on.
  bool validates() const { return !valid.empty() || valid_fraction > 0; }
};

/// Makes the path of a data.train or data.valid entry absolute, and keeps its leading weight.
std::string anchor_source(std::string_view text, const std::filesystem::path& base);

/// Refuses weights that only some entries of a key have, or that pause every training source.
void check_source_weights(const DataOptions& options);

/// Puts data.chat-template into the files, if it is set.
void put_chat_template(const DataOptions& options, TokenizerFiles& files);

/// The tokenizer in effect, for a checkpoint to carry: data.tokenizer's files, else the model's,
/// with data.chat-template in them.
TokenizerFiles tokenizer_in_effect(const DataOptions& options);

}  // namespace weft
