#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "architecture/inventory.h"
#include "base/units.h"
#include "checkpoint/open_model.h"
#include "checkpoint/reader.h"
#include "cli/commands.h"
#include "hub/band_reader.h"
#include "hub/config_text.h"
#include "hub/model_files.h"
#include "hub/whole_weights.h"

namespace weft {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::ordered_json;

struct Inspection {
  fs::path path;
  std::string kind;
  std::shared_ptr<Checkpoint> checkpoint;  ///< Null for Hugging Face files.
  std::vector<NamedTensor> weights;
  std::vector<std::string> side_files;
  /// The number of values of each kind, such as exp_avg.
  std::map<std::string, int64_t> optimizer_values;
  std::string verdict;  ///< The result of --check.
};

Inspection inspect_checkpoint(const std::shared_ptr<Checkpoint>& checkpoint, bool check) {
  Inspection found{checkpoint->folder(), "checkpoint", checkpoint};
  for (const NamedTensor& tensor : found.checkpoint->tensors()) {
    const std::string rest = tensor.name.substr(tensor.name.find('/') + 1);
    if (tensor.name.starts_with(weights_prefix)) {
      found.weights.push_back({rest, tensor.shape});
    } else {
      found.optimizer_values[rest.substr(0, rest.find('/'))] += tensor.size();
    }
  }
  for (const auto& file : found.checkpoint->state().side_files) {
    found.side_files.push_back(file.first);
  }
  if (check) {
    found.checkpoint->verify();
    found.verdict = "every checksum matches";
  }
  return found;
}

void read_every_value(TensorSource& source) {
  for (const NamedTensor& tensor : source.tensors()) {
    hub::BandReader band(source, tensor);
    while (band.next()) continue;
  }
}

Inspection inspect_hub_model(const fs::path& path, const std::string& variant, bool check) {
  const ModelFiles files = open_model(path, variant);
  Inspection found{files.origin, files.adapter ? "peft" : files.weights ? "huggingface" : "config"};
  found.weights = files.adapter   ? files.adapter->all->tensors()
                  : files.weights ? files.weights->tensors()
                                  : named_tensors(parse_model_config(files.config));
  if (files.weights)
    std::ranges::move(files.weights->non_weights(), std::back_inserter(found.weights));
  for (const auto& file : files.side_files) found.side_files.push_back(file.first);
  if (check) {
    if (!files.weights) refuse("{} has no weights to check", path.string());
    StrictWeights strict = whole_weights(files, parse_model_config(files.config));
    read_every_value(strict);
    found.verdict = "the tensors fit config.json and can be read; any zip checksums match";
    for (const std::string& note : strict.notes()) found.verdict += "; " + note;
  }
  return found;
}

void print_json(const Inspection& found) {
  Json json{{"path", found.path.string()}, {"kind", found.kind}};
  if (found.checkpoint) {
    const CheckpointState& state = found.checkpoint->state();
    json["format_version"] = state.format_version;
    json["step"] = state.step;
    json["updates"] = state.updates;
    json["tokens"] = state.tokens;
    json["loss_scale"] = state.loss_scale;
    json["shards"] = found.checkpoint->shard_count();
    json["bytes"] = found.checkpoint->file_bytes();
    json["frozen"] = found.checkpoint->frozen_names();
    json["optimizer"] = found.optimizer_values;
    json["settings"] = state.settings;
  }
  json["parameters"] = total_size(found.weights);
  json["files"] = found.side_files;
  json["checked"] = !found.verdict.empty();
  // Inserting by name would search the whole ordered object for each tensor.
  Json::object_t tensors;
  tensors.reserve(found.weights.size());
  for (const NamedTensor& tensor : found.weights) tensors.emplace_back(tensor.name, tensor.shape);
  json["tensors"] = std::move(tensors);
  fmt::print("{}\n", json.dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace));
}

void print_tensors(const std::vector<NamedTensor>& tensors) {
  size_t width = 0;
  for (const NamedTensor& tensor : tensors) width = std::max(width, tensor.name.size());
  for (const NamedTensor& tensor : tensors) {
    fmt::print("{:{}}  {:>16}  {:>6}\n", escaped(tensor.name), width,
               fmt::format("{}", fmt::join(tensor.shape, " x ")), format_count(tensor.size()));
  }
}

void print_line(std::string_view label, std::string_view text) {
  log_line(stdout, fmt::format("{:12}{}", label, text));
}

void print_checkpoint(const Inspection& found) {
  const Checkpoint& checkpoint = *found.checkpoint;
  const CheckpointState& state = checkpoint.state();
  print_line("step",
             fmt::format("{}, after {} and {}", state.step, format_count(state.updates, "update"),
                         format_count(state.tokens, "token")));
  if (state.loss_scale != 1) print_line("loss scale", fmt::format("{}", state.loss_scale));
  std::vector<std::string> kinds;
  kinds.reserve(found.optimizer_values.size());
  for (const auto& kind : found.optimizer_values) kinds.push_back(kind.first);
  print_line("optimizer", kinds.empty() ? "no state" : fmt::format("{}", fmt::join(kinds, ", ")));
  if (const int64_t frozen = std::ssize(checkpoint.frozen_names()); frozen > 0) {
    print_line("frozen",
               format_count(frozen, "tensor") + ", in files that the run's checkpoints share");
  }
  print_line("size",
             fmt::format("{} in {}, format version {}", format_bytes(checkpoint.file_bytes()),
                         format_count(checkpoint.shard_count(), "shard"), state.format_version));
}

/// The summary comes last, where a long list does not push it off the screen.
void print_text(const Inspection& found) {
  print_tensors(found.weights);
  fmt::print("\n");
  print_line(found.kind, found.path.string());
  print_line("weights",
             fmt::format("{} in {}", format_count(total_size(found.weights), "parameter"),
                         format_count(std::ssize(found.weights), "tensor")));
  if (found.checkpoint) print_checkpoint(found);
  if (!found.side_files.empty()) {
    print_line("files", fmt::format("{}", fmt::join(found.side_files, ", ")));
  }
  if (!found.verdict.empty()) print_line("check", found.verdict);
}

void inspect(const Arguments& arguments) {
  const fs::path path = arguments.operands.at(0);
  const bool check = arguments.has("check");
  const std::string variant = arguments.text("variant").value_or("");
  const std::shared_ptr<Checkpoint> checkpoint = open_checkpoint(path);
  if (checkpoint && !variant.empty())
    refuse("{} is a checkpoint, and has no variants", path.string());
  const Inspection found =
      checkpoint ? inspect_checkpoint(checkpoint, check) : inspect_hub_model(path, variant, check);
  (arguments.has("json") ? print_json : print_text)(found);
}

}  // namespace

Command inspect_command() {
  return {.name = "inspect",
          .operands = {"MODEL"},
          .summary = "Show a model's step, shapes and sizes",
          .details =
              "MODEL is a checkpoint folder, a run folder (its newest checkpoint), a Hugging "
              "Face folder or a config.json. Damage gives exit status 2.",
          .flags = {{"check", "", "Read all of it and verify every checksum"},
                    {"json", "", "Print one line of JSON"},
                    {"variant", "NAME", "Which weights, where a folder holds several"}},
          .run = inspect};
}

}  // namespace weft
