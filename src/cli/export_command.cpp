#include <algorithm>

#include "base/units.h"
#include "checkpoint/open_model.h"
#include "cli/commands.h"
#include "hub/export.h"
#include "hub/peft_folder.h"
#include "hub/weight_files.h"
#include "io/output_path.h"

namespace weft {
namespace {

namespace fs = std::filesystem;

std::vector<fs::path> weight_paths(const fs::path& folder,
                                   const std::optional<std::string>& variant) {
  std::vector<fs::path> paths;
  if (std::error_code ignored; !fs::is_directory(folder, ignored)) return paths;
  for (const hub::WeightFile& file : hub::list_weight_files(folder)) {
    if (!variant || file.variant == *variant) paths.push_back(folder / file.name);
  }
  return paths;
}

ExportOptions export_options(const Arguments& arguments) {
  ExportOptions options;
  if (arguments.text("format") == "torch") options.format = WeightFormat::torch;
  options.dtype = arguments.dtype("dtype");
  options.max_shard_bytes = arguments.bytes("max-shard-size").value_or(options.max_shard_bytes);
  if (options.max_shard_bytes <= 0) refuse("--max-shard-size must be above 0, as in 5GB.");
  options.variant = arguments.text("variant").value_or("");
  options.force = arguments.has("force");
  return options;
}

void run_export(const Arguments& arguments) {
  const ExportOptions options = export_options(arguments);
  const fs::path folder = arguments.output(1);
  const std::string from_variant = arguments.text("from-variant").value_or("");
  const ModelFiles model = open_model(arguments.operands[0], from_variant);
  // A new variant may be exported into the model's own folder, so only the variant being read
  // counts as input. If the folder has just one variant, that one is read even if it is not named.
  std::vector<fs::path> inputs = weight_paths(model.origin, from_variant);
  if (inputs.empty()) inputs = weight_paths(model.origin, {});
  if (model.adapter) std::ranges::copy(model.weight_files, std::back_inserter(inputs));
  check_model_output(folder, weight_paths(folder, options.variant), inputs);
  const ExportSummary summary =
      (arguments.has("adapter") ? export_adapter : export_model)(model, folder, options);
  fmt::print("Exported {} to {}: {}, {} parameters in {}, {} in {}.\n",
             escaped(model.origin.string()), escaped(arguments.operands[1]),
             escaped(summary.architecture), format_count(summary.parameters),
             name_of(summary.dtype), format_bytes(summary.parameters * size_of(summary.dtype)),
             format_count(summary.shards, "weight file"));
  if (!summary.warning.empty()) log_line(stderr, "warning: " + summary.warning);
}

}  // namespace

Command export_command() {
  return {
      .name = "export",
      .operands = {"MODEL", "DIR"},
      .summary = "Write a model as a Hugging Face folder",
      .details =
          "MODEL is a run folder (its newest checkpoint), a checkpoint or a Hugging Face "
          "folder. DIR gets the weights, config.json, and the source's tokenizer, chat "
          "template, generation config and auto_map code.\n"
          "A DIR that holds a model is refused, unless this one is another variant of it or "
          "--force replaces it. The weights that are being read are never replaced.",
      .flags = {{"format",
                 "FORMAT",
                 "The weights' format (default: safetensors)",
                 {"safetensors", "torch"}},
                {"dtype", "DTYPE",
                 "The weights' type (default: the config's, or fp32 if it was trained or "
                 "stored in another)",
                 dtype_choices()},
                {"max-shard-size", "SIZE", "The most weights in one file (default: 5GB)"},
                {"variant", "NAME", "Put NAME in the weight files' names"},
                {"from-variant", "NAME", "The variant to read, if MODEL holds several"},
                {"adapter", "", "Write the LoRA adapter as a PEFT folder, instead of merging it"},
                {"force", "", "Replace the model in DIR"}},
      .run = run_export};
}

}  // namespace weft
