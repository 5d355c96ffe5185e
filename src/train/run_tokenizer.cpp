#include "train/run_tokenizer.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "checkpoint/checksum.h"
#include "checkpoint/format_1_json.h"
#include "checkpoint/reader.h"
#include "hub/generation_config.h"
#include "io/json_file.h"
#include "tokenizer/files.h"
#include "train/origins.h"

namespace weft {
namespace {

namespace fs = std::filesystem;

constexpr const char* chat_date_record = "chat date";
constexpr const char* chat_template_key = "data.chat-template";

bool has_own_template(const CheckpointState& saved) {
  const auto checksum = saved.settings.find(chat_template_key);
  return checksum != saved.settings.end() && !checksum->second.empty() &&
         saved.side_files.contains(chat_template_name);
}

bool has_recorded_name(const DataOptions& data, const CheckpointState& saved) {
  const auto name = saved.settings.find("data.tokenizer");
  return name != saved.settings.end() && name->second == last_name(data.tokenizer);
}

/// JSON files count by their values. read_tokenizer_files() may add an EOS token from config.json,
/// which may be gone, so that token is compared only if both sides have one.
bool says_the_same(const std::string& name, const std::string& saved, const std::string& now) {
  if (saved == now || !name.ends_with(".json")) return saved == now;
  auto before = decode_json(saved, name + " of the checkpoint");
  auto after = decode_json(checkpoint::as_strict_json(now), name);
  for (const char* key : {"eos_token", tokenizing::ordinary_end_key}) {
    if (before.contains(key) == after.contains(key)) continue;
    (before.contains(key) ? before : after).erase(key);
  }
  return before == after;
}

/// Returns no files if the model is gone.
SideFiles side_files_at(const fs::path& model, const std::string& config) {
  try {
    if (fs::is_regular_file(model)) return read_side_files(model.parent_path(), config);
    const auto checkpoint = open_checkpoint(model);
    return checkpoint ? checkpoint->state().side_files : read_side_files(model, config);
  } catch (const Error& error) {
    if (error.code() != ExitCode::bad_input) throw;
    return {};
  }
}

}  // namespace

SideFiles side_files_in_effect(const DataOptions& data, const OpenModel& model) {
  SideFiles files = model.files.side_files;
  if (!data.tokenizer.empty()) {
    std::erase_if(files, [](const auto& file) {
      return file.first != "generation_config.json" && !file.first.ends_with(".py") &&
             !file.first.ends_with("processor_config.json");
    });
    files.merge(tokenizer_in_effect(data));
  }
  put_chat_template(data, files);
  if (model.config.task != ModelTask::causal) return files;
  drop_ids_of_former_tokenizer(files, model.files.side_files);
  if (!data.eos.empty()) add_end_token(files, data.eos, model.config_text);
  return files;
}

TokenizerFiles tokenizer_among(SideFiles files) {
  std::erase_if(files, [](const auto& file) {
    return std::ranges::count(tokenizing::file_names, file.first) == 0;
  });
  return files;
}

std::optional<SideFiles> changed_tokenizer(const Settings& deck, const CheckpointState& saved) {
  const fs::path location = deck.data.tokenizer;
  SideFiles files;
  if (!location.empty()) {
    // A missing path of another name is a mistake, which reading it reports.
    const bool exists = path_exists(main_tokenizer_file(location));
    if (exists || !has_recorded_name(deck.data, saved)) files = read_tokenizer_files(location);
  } else if (!deck.model.path.empty() && !tokenizer_among(saved.side_files).empty()) {
    files = side_files_at(deck.model.path, saved.config);
  }
  SideFiles compared = files;
  if (!files.empty() && !deck.data.chat_template.empty() && has_own_template(saved)) {
    set_chat_template(compared, saved.side_files.at(chat_template_name));
  }
  for (const auto& [name, bytes] : tokenizer_among(compared)) {
    const auto copy = saved.side_files.find(name);
    if (copy == saved.side_files.end() || !says_the_same(name, copy->second, bytes)) return files;
  }
  return std::nullopt;
}

void adopt_saved_chat(DataOptions& data, const CheckpointState& saved) {
  if (saved.records.contains(chat_date_record)) data.chat_date = saved.records.at(chat_date_record);
  if (!data.chat_template.empty() && !path_exists(data.chat_template) && has_own_template(saved)) {
    data.saved_chat_template = saved.side_files.at(chat_template_name);
  }
}

void record_chat(const DataOptions& data, const TrainingStream& stream, CheckpointState& state) {
  state.records[chat_date_record] = data.chat_date;
  if (!data.chat_template.empty()) {
    state.settings[chat_template_key] =
        checkpoint::checksum_text(state.side_files.at(chat_template_name));
  }
  for (const int64_t token : stream.turn_ends()) {
    add_end_token(state.side_files, std::to_string(token), state.config);
  }
}

Settings with_saved_tokenizer(Settings deck, const fs::path& model) {
  const auto checkpoint = open_checkpoint(model);
  if (!checkpoint) return deck;
  adopt_saved_chat(deck.data, checkpoint->state());
  if (deck.data.tokenizer.empty() || !has_recorded_name(deck.data, checkpoint->state()))
    return deck;
  if (changed_tokenizer(deck, checkpoint->state())) {
    refuse(
        "{} is not the tokenizer that {} was trained with. To use the checkpoint's own, give "
        "--data.tokenizer=",
        deck.data.tokenizer, model.string());
  }
  deck.data.saved_tokenizer = tokenizer_among(checkpoint->state().side_files);
  return deck;
}

}  // namespace weft
