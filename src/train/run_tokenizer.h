// Which tokenizer a run uses and carries in its checkpoints.
#pragma once

#include "checkpoint/state.h"
#include "train/setup.h"

namespace weft {

/// Returns the model's side files, with the tokenizer and the end token that the run really uses.
SideFiles side_files_in_effect(const DataOptions& data, const OpenModel& model);

/// Returns those of `files` that belong to the tokenizer.
TokenizerFiles tokenizer_among(SideFiles files);

/// Returns the files of data.tokenizer, or else the side files of model.path, if their tokenizer is
/// not the checkpoint's. A file that is missing is no change, since the checkpoint has a copy.
std::optional<SideFiles> changed_tokenizer(const Settings& deck, const CheckpointState& saved);

/// Takes from a checkpoint the date that its chat template was given, and its copy of
/// data.chat-template if that file is gone.
void adopt_saved_chat(DataOptions& data, const CheckpointState& saved);
/// Records that date and the template's checksum, and lets the model stop where its turns end.
void record_chat(const DataOptions& data, const TrainingStream& stream, CheckpointState& state);

/// For scoring `model`. If that is a checkpoint that was trained with the deck's data.tokenizer,
/// the result uses its copy of the tokenizer. Refuses a tokenizer that has changed since.
Settings with_saved_tokenizer(Settings deck, const std::filesystem::path& model);

}  // namespace weft
