#include "generate/generation.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <chrono>
#include <nlohmann/json.hpp>
#include <set>

#include "architecture/families/families.h"
#include "architecture/inventory.h"
#include "base/clock.h"
#include "base/units.h"
#include "checkpoint/folders.h"
#include "checkpoint/reader.h"
#include "generate/continuation.h"
#include "generate/sampler.h"
#include "hub/generation_config.h"
#include "hub/whole_weights.h"
#include "io/json_rows.h"
#include "io/utf8.h"
#include "tokenizer/chat_template.h"
#include "tokenizer/encoder.h"

namespace weft {
namespace {

using Clock = std::chrono::steady_clock;
using Ids = std::vector<int32_t>;
using Stop = GenerationSummary::Stop;

constexpr int64_t default_max_tokens = 256;

ModelConfig causal_config(const ModelFiles& model) {
  ModelConfig config = model_config(config_of_weights(model));
  if (config.task != ModelTask::causal) {
    refuse("{} does not predict next tokens, since it is {}. Score it with weft eval.",
           model.origin.string(), config.bidirectional ? "an encoder" : "a classifier");
  }
  return config;
}

Tokenizer open_tokenizer(const ModelFiles& model, const std::string& location) {
  if (!location.empty()) return Tokenizer::load(location);
  if (!has_vocabulary(model.side_files)) {
    refuse("{} has no tokenizer.json. Name the tokenizer that it was trained with in --tokenizer.",
           model.origin.string());
  }
  return Tokenizer(model.side_files, model.origin.string());
}

struct EncodedPrompt {
  Ids ids;
  std::optional<int32_t> turn_end;  ///< The token with which the chat template ends an answer.
};

EncodedPrompt encode_chat(const ModelFiles& model, const Tokenizer& tokenizer,
                          const GenerationOptions& options) {
  const ChatSettings settings(
      options.tokenizer.empty() ? model.side_files : read_tokenizer_files(options.tokenizer),
      ScoredTurns::assistant, "");
  if (settings.json.empty()) {
    refuse(
        "--chat needs a chat template, and {} has none. Leave it out, or give a --tokenizer that "
        "has one.",
        options.tokenizer.empty() ? model.origin.string() : options.tokenizer);
  }
  std::string messages = "[";
  if (options.system) {
    require_utf8(*options.system, "--system", 1);
    messages += fmt::format(R"({{"role":"system","content":{}}},)", json_string(*options.system));
  }
  require_utf8(options.prompt, "the prompt", 1);
  messages += fmt::format(R"({{"role":"user","content":{}}}])", json_string(options.prompt));
  const auto [text, ending] = ChatRenderer(settings, tokenizer).prompt({{"prompt", messages}});
  EncodedPrompt prompt{.turn_end = tokenizer.find(ending)};
  tokenizing::Encoder(tokenizer, 1).encode(text, prompt.ids);
  return prompt;
}

void check_prompt(const Ids& ids, const ModelConfig& config) {
  if (ids.empty()) refuse("--prompt gives no token to start from. Write a longer one.");
  if (const int32_t highest = std::ranges::max(ids); highest >= config.vocabulary) {
    refuse("--prompt has the token {}, but the model has only {}. Name its own tokenizer.", highest,
           config.vocabulary);
  }
  if (config.learned_positions && std::ssize(ids) > config.max_positions) {
    refuse(
        "--prompt has {} tokens, but the model has embeddings for only {} positions. Shorten it.",
        ids.size(), config.max_positions);
  }
}

/// Returns the data.eos of the run that wrote a checkpoint. It is empty for any other model.
std::string eos_of_training(const ModelFiles& model) {
  if (!locate_checkpoint(model.origin)) return {};
  const auto settings = Checkpoint(model.origin).state().settings;
  const auto eos = settings.find("data.eos");
  return eos == settings.end() ? std::string() : eos->second;
}

std::set<int64_t> end_tokens(const ModelFiles& model, const Tokenizer& tokenizer,
                             const GenerationConfig& asked, const std::string& eos) {
  std::set<int64_t> ids;
  if (const auto id = tokenizer.end_token(eos.empty() ? eos_of_training(model) : eos)) {
    ids.insert(*id);
  }
  if (!eos.empty()) return ids;
  ids.insert(asked.end_tokens.begin(), asked.end_tokens.end());
  if (!asked.end_tokens.empty()) return ids;
  const std::vector<int64_t> inherited =
      special_ids_of_config(model.config, "eos_token_id", tokenizer.special_tokens());
  ids.insert(inherited.begin(), inherited.end());
  return ids;
}

Sampling sampling_of(const GenerationOptions& options, const GenerationConfig& asked) {
  const bool samples = asked.samples || options.top_k || options.top_p;
  // A file that asks for greedy decoding often has a temperature of 0, which would defeat --top-k.
  const bool needs_heat = asked.temperature == 0 && (options.top_k || options.top_p);
  const double temperature = needs_heat ? 1 : asked.temperature;
  return {.repetition_penalty = options.repetition_penalty.value_or(asked.repetition_penalty),
          .temperature = options.temperature.value_or(samples ? temperature : 0),
          .top_k = options.top_k.value_or(asked.top_k),
          .top_p = options.top_p.value_or(asked.top_p),
          .min_p = asked.min_p,
          .seed = options.seed};
}

int64_t token_limit(const GenerationOptions& options, const GenerationConfig& asked,
                    int64_t prompt_tokens) {
  const int64_t room = asked.max_length.value_or(0) - prompt_tokens;
  return options.max_tokens.value_or(
      asked.max_new_tokens.value_or(room > 0 ? room : default_max_tokens));
}

void refuse_unless_it_fits(const Device& device, const ModelConfig& config, DType precision,
                           int64_t tokens) {
  const int64_t weights = parameter_count(config) * size_of(precision);
  const int64_t free = device.free_bytes();
  if (weights > free) {
    refuse("the weights need {} in {}, but only {} is free. {}", format_bytes(weights),
           name_of(precision), format_bytes(free),
           precision == DType::fp32 ? "Try --precision bf16." : "Use a larger machine.");
  }
  const int64_t most = (free - weights) / KvCache::bytes_per_token(config, precision);
  if (tokens > most) {
    refuse("free memory holds the keys and values of {} tokens, not {}. Lower --max-tokens.", most,
           tokens);
  }
}

}  // namespace

GenerationSummary generate(const ModelFiles& model, const GenerationOptions& options,
                           const GenerationListener& listener) {
  const ModelConfig config = causal_config(model);
  StrictWeights weights = whole_weights(model, config);
  if (!weights.absent().empty()) {
    refuse("{} has no head: it lacks {}. Train one with weft train.", model.origin.string(),
           weights.absent().front());
  }
  for (const std::string& note : weights.notes()) listener.note(note + ".");
  const Tokenizer tokenizer = open_tokenizer(model, options.tokenizer);
  if (!tokenizer.note().empty()) listener.note(tokenizer.note());
  auto [ids, turn_end] = options.chat ? encode_chat(model, tokenizer, options)
                                      : EncodedPrompt{tokenizer.encode_prompt(options.prompt)};
  check_prompt(ids, config);
  const GenerationConfig asked = read_generation_config(model.side_files);
  std::set<int64_t> ends = end_tokens(model, tokenizer, asked, options.eos);
  if (turn_end && options.eos.empty()) ends.insert(*turn_end);
  if (!options.eos.empty() && *ends.begin() >= config.vocabulary) {
    refuse("--eos is the token {}, but the model has only {}. Name one of those.", *ends.begin(),
           config.vocabulary);
  }
  const Sampling sampling = sampling_of(options, asked);

  // The last token is printed but never fed back, so it needs no position.
  GenerationSummary summary{.stop = Stop::token_limit, .prompt_tokens = std::ssize(ids)};
  int64_t capacity = summary.prompt_tokens + token_limit(options, asked, summary.prompt_tokens) - 1;
  if (config.learned_positions && capacity > config.max_positions) {
    capacity = config.max_positions;
    summary.stop = Stop::position_limit;
  }
  Device device({.deterministic = true});
  refuse_unless_it_fits(device, config, options.precision, capacity);
  if (!asked.ignored_fields.empty()) {
    listener.note(fmt::format("weft ignores {} of generation_config.json.",
                              fmt::join(asked.ignored_fields, ", ")));
  }
  Continuation continuation(config, weights, options.precision, capacity, device);

  if (!options.chat) listener.text(options.prompt);
  TextStream text(tokenizer, ids);
  const Clock::time_point start = Clock::now();
  while (std::ssize(ids) <= capacity) {
    const std::span<const int32_t> unseen =
        std::span(ids).last(summary.new_tokens == 0 ? ids.size() : 1);
    const int32_t id = choose_token(continuation.feed(unseen), ids, sampling);
    if (++summary.new_tokens == 1) summary.prompt_seconds = seconds_since(start);
    if (ends.contains(id)) {
      summary.stop = Stop::end_token;
      break;
    }
    if (!tokenizer.has_token(id)) ++summary.unknown_tokens;
    ids.push_back(id);
    listener.text(text.push(id));
  }
  listener.text(text.finish());
  summary.later_seconds = seconds_since(start) - summary.prompt_seconds;
  return summary;
}

}  // namespace weft
