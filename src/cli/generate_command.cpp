#include "base/units.h"
#include "checkpoint/open_model.h"
#include "cli/commands.h"
#include "generate/generation.h"

namespace weft {
namespace {

constexpr int64_t most_tokens = int64_t{1} << 30;

void check_ranges(const GenerationOptions& options) {
  if (options.system && !options.chat) refuse("--system is a part of a chat. Add --chat.");
  if (options.temperature.value_or(0) < 0) refuse("--temperature must be 0 or more.");
  if (const double top_p = options.top_p.value_or(1); top_p <= 0 || top_p > 1) {
    refuse("--top-p must be above 0, and at most 1.");
  }
  if (options.repetition_penalty.value_or(1) <= 0) refuse("--repetition-penalty must be above 0.");
  if (options.max_tokens.value_or(0) > most_tokens) {
    refuse("--max-tokens must be at most {}.", most_tokens);
  }
  if (options.temperature == 0 && (options.top_k || options.top_p)) {
    refuse(
        "--temperature 0 takes the likeliest token. Leave out --top-k and --top-p, or raise it.");
  }
}

GenerationOptions options_of(const Arguments& arguments) {
  GenerationOptions options{.prompt = arguments.text("prompt").value_or(""),
                            .chat = arguments.has("chat"),
                            .system = arguments.text("system"),
                            .tokenizer = arguments.text("tokenizer").value_or(""),
                            .eos = arguments.text("eos").value_or(""),
                            .max_tokens = arguments.count("max-tokens"),
                            .temperature = arguments.number("temperature"),
                            .top_k = arguments.count("top-k", 0),
                            .top_p = arguments.number("top-p"),
                            .repetition_penalty = arguments.number("repetition-penalty"),
                            .seed = static_cast<uint64_t>(arguments.count("seed", 0).value_or(0))};
  options.precision = arguments.dtype("precision").value_or(options.precision);
  check_ranges(options);
  return options;
}

std::string describe(const GenerationSummary& summary) {
  using Stop = GenerationSummary::Stop;
  std::string text = fmt::format("Stopped at {}, after {}. The prompt's {} took {}",
                                 summary.stop == Stop::end_token     ? "the end token"
                                 : summary.stop == Stop::token_limit ? "the limit of --max-tokens"
                                                                     : "the model's last position",
                                 format_count(summary.new_tokens, "new token"),
                                 format_count(summary.prompt_tokens, "token"),
                                 format_duration(summary.prompt_seconds));
  if (summary.new_tokens == 1) return text + ".";
  return text + fmt::format(", and the rest came at {} tokens/s.",
                            format_three_digits(static_cast<double>(summary.new_tokens - 1) /
                                                summary.later_seconds));
}

void run_generate(const Arguments& arguments) {
  const GenerationOptions options = options_of(arguments);
  const ModelFiles model =
      open_model(arguments.operands[0], arguments.text("variant").value_or(""));
  const GenerationSummary summary = generate(model, options, {print_result, print_note});
  print_result("\n");
  if (summary.unknown_tokens > 0) {
    print_note(fmt::format("the text leaves out {} that the tokenizer lacks.",
                           format_count(summary.unknown_tokens, "token")));
  }
  fmt::print(stderr, "{}\n", describe(summary));
}

}  // namespace

Command generate_command() {
  return {
      .name = "generate",
      .operands = {"MODEL"},
      .summary = "Continue a text, to see what a model learned",
      .details =
          "MODEL is a run folder (its newest checkpoint), a checkpoint or a Hugging Face folder. "
          "The prompt and its continuation go to standard output as they are made. With --chat, "
          "the prompt is a user's message in the model's chat template, and only the answer is "
          "printed.\n"
          "Defaults come from the model's generation_config.json. Unless that asks for sampling, "
          "or --temperature, --top-k or --top-p is given, each token is the likeliest.\n"
          "It needs no launcher. A CPU build runs it on the CPU, and a CUDA build on one GPU.",
      .flags = {{"prompt", "TEXT", "The text to continue", {}, true},
                {"chat", "", "Apply the chat template, and print the assistant's answer"},
                {"system", "TEXT", "The system message of the chat"},
                {"max-tokens", "N", "The most new tokens (default: the model's, else 256)"},
                {"temperature", "T", "Divides the logits; 0 takes the likeliest token"},
                {"top-k", "K",
                 "Sample among the K likeliest; 0 is all (default: the model's, else 50)"},
                {"top-p", "P", "Sample among the fewest tokens whose probability reaches P"},
                {"repetition-penalty", "R", "Above 1, makes the tokens so far less likely"},
                {"seed", "N", "The seed of the sampling (default: 0)"},
                {"eos", "TOKEN", "Stop at this token, by text or id, and at no other"},
                {"tokenizer", "PATH", "A folder with tokenizer.json, that file, or bytes"},
                {"precision", "DTYPE", "Default: fp32 on a CPU, bf16 on a GPU", dtype_choices()},
                {"variant", "NAME", "The variant to read, if MODEL holds several"}},
      .run = run_generate};
}

}  // namespace weft
