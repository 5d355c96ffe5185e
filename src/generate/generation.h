// The work of `weft generate`: loads a model, and continues one prompt.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "hub/model_files.h"

namespace weft {

/// An option that is not set takes its value from the model's generation_config.json.
struct GenerationOptions {
  std::string prompt;
  bool chat = false;  ///< Whether the prompt is a user's message for the chat template.
  std::optional<std::string> system;
  /// Takes the same values as data.tokenizer. If empty, the model's is used.
  std::string tokenizer;
  std::string eos;  ///< A token's text or id. If empty, the model's end tokens are used.
  std::optional<int64_t> max_tokens;
  std::optional<double> temperature;
  std::optional<int64_t> top_k;
  std::optional<double> top_p;
  std::optional<double> repetition_penalty;
  uint64_t seed = 0;
  DType precision = built_for_gpu() ? DType::bf16 : DType::fp32;
};

struct GenerationListener {
  /// Receives the prompt once the model is loaded, unless it is a chat, and then the new text in
  /// whole characters.
  std::function<void(const std::string&)> text;
  std::function<void(const std::string&)> note;
};

struct GenerationSummary {
  enum class Stop { end_token, token_limit, position_limit };

  Stop stop = Stop::end_token;
  int64_t prompt_tokens = 0;
  int64_t new_tokens = 0;      ///< This includes the end token.
  int64_t unknown_tokens = 0;  ///< Ids that the tokenizer lacks, which produce no text.
  double prompt_seconds = 0;   ///< The time until the first new token.
  double later_seconds = 0;
};

GenerationSummary generate(const ModelFiles& model, const GenerationOptions& options,
                           const GenerationListener& listener);

}  // namespace weft
