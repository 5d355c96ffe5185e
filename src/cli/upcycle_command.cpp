#include <fmt/ranges.h>

#include "architecture/inventory.h"
#include "base/units.h"
#include "checkpoint/folders.h"
#include "checkpoint/open_model.h"
#include "checkpoint/reader.h"
#include "checkpoint/write_model.h"
#include "cli/commands.h"
#include "hub/config_text.h"
#include "hub/upcycle.h"

namespace weft {
namespace {

std::string data_position_of(const ModelFiles& model) {
  return locate_checkpoint(model.origin) ? Checkpoint(model.origin).state().data_position : "";
}

void run_upcycle(const Arguments& arguments) {
  const UpcycleOptions options{
      .experts = arguments.count("experts").value_or(0),
      .top_k = arguments.count("top-k").value_or(0),
      .granularity = arguments.count("granularity").value_or(1),
      .seed = static_cast<uint64_t>(arguments.count("seed", 0).value_or(0))};
  const std::filesystem::path folder = arguments.output(1);
  const ModelFiles dense =
      open_model(arguments.operands[0], arguments.text("from-variant").value_or(""));
  std::vector<std::string> left_out;
  const ModelFiles sparse = upcycle(dense, options, left_out);
  write_model(sparse, data_position_of(dense), folder, arguments.has("force"));

  const ModelConfig config = parse_model_config(sparse.config);
  fmt::print("Upcycled {} to {}: model_type {}, {} of width {}, top {}, {} parameters.\n",
             escaped(dense.origin.string()), escaped(arguments.operands[1]), config.family,
             format_count(options.experts, "expert"), config.moe.expert_width, options.top_k,
             format_count(parameter_count(config)));
  if (!left_out.empty()) {
    print_note(fmt::format("this task leaves out the files' {}.", fmt::join(left_out, ", ")));
  }
  if (options.starves_router()) {
    fmt::print(
        stderr,
        "warning: with --top-k {} each token goes to one copy of the MLP, at full weight, so "
        "the task loss gives the router no gradient for that choice. Use --top-k {} or more{}.\n",
        options.top_k, 2 * options.granularity,
        options.experts < 2 * options.granularity ? ", with as many --experts" : "");
  }
}

}  // namespace

Command upcycle_command() {
  return {
      .name = "upcycle",
      .operands = {"MODEL", "DIR"},
      .summary = "Turn a dense model into a mixture of experts",
      .details =
          "MODEL is a run folder (its newest checkpoint), a checkpoint or a Hugging Face folder. "
          "Each MLP becomes copies of itself behind a random router, so the logits stay the same.\n"
          "DIR is a checkpoint. Name it in model.path to train on, and in data.continue-from to go "
          "on with the data that MODEL's run had not yet seen.",
      .flags = {{"experts", "E", "Experts in each layer", {}, true},
                {"top-k", "K", "Experts that each token goes to", {}, true},
                {"granularity", "G",
                 "Split each MLP into G experts; G divides E and K (default: 1)"},
                {"seed", "N", "The seed of the routers (default: 0)"},
                {"from-variant", "NAME", "The variant to read, if MODEL holds several"},
                {"force", "", "Replace the model in DIR"}},
      .run = run_upcycle};
}

}  // namespace weft
