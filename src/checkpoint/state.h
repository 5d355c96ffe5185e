// The state that a checkpoint holds besides its tensors, and the naming of the tensors.
#pragma once

#include <cstdint>
#include <map>
#include <string>

namespace weft {

/// The format that this weft writes. It reads this one and all before it.
inline constexpr int64_t checkpoint_format_version = 2;

/// A tensor's name in a checkpoint is a prefix, then its Hugging Face name. Tensors under other
/// prefixes than these are stored and read in the same way.
inline constexpr const char* weights_prefix = "model/";
inline constexpr const char* optimizer_prefix = "optimizer/";  ///< Then a state's name and "/".

/// Everything that affects a run's result. A key is either a deck key, such as `optimizer.lr`, or a
/// deck key, a space and a detail, such as `data.train web.bin` for that file's fingerprint.
using ResultSettings = std::map<std::string, std::string>;
inline constexpr const char* precision_key = "train.precision";
/// The rate of the checkpoint's step, which is recorded among the settings but never compared.
inline constexpr const char* learning_rate_key = "learning rate";

/// The record of a run with LoRA that holds its adapter_config.json.
inline constexpr const char* adapter_record = "adapter";

struct CheckpointState {
  int64_t format_version = checkpoint_format_version;  ///< Of the file that was read.
  int64_t step = 0;
  int64_t updates = 0;  ///< The steps that were not skipped, for Adam's bias correction.
  int64_t tokens = 0;
  double loss_scale = 1;
  int64_t good_steps = 0;                         ///< Since the loss scale last changed.
  std::string data_position;                      ///< JSON that only the data layer reads.
  std::string config;                             ///< The text of config.json.
  std::map<std::string, std::string> side_files;  ///< File name to bytes: tokenizer and so on.
  std::string deck;                               ///< The text of deck.ini, as a record.
  ResultSettings settings;
  /// Named texts without zero bytes, which a reader may ignore. A format 1 file has none.
  std::map<std::string, std::string> records;
  /// The features that a reader must know to use the checkpoint, each with a description for the
  /// message of a reader that does not.
  std::map<std::string, std::string> required;

  bool operator==(const CheckpointState&) const = default;
};

}  // namespace weft
