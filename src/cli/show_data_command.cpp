#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/units.h"
#include "checkpoint/open_model.h"
#include "checkpoint/reader.h"
#include "cli/commands.h"
#include "data/position.h"
#include "data/prepare.h"
#include "deck/deck.h"
#include "io/output_path.h"
#include "train/format_1_run.h"
#include "train/run_tokenizer.h"
#include "train/setup.h"

namespace weft {
namespace {

constexpr int64_t default_shown_samples = 5;

struct ShownSample {
  std::vector<int32_t> ids;
  std::vector<int> scored;
  std::vector<size_t> starts;  ///< Where each sequence begins in `ids`.
  int64_t label = no_label;    ///< The class, or the right choice.

  /// In a causal sequence, a token's label is the next token. The last label is a token of its own.
  void add(std::span<const int32_t> tokens, std::span<const int32_t> labels, bool is_causal) {
    starts.push_back(ids.size());
    ids.insert(ids.end(), tokens.begin(), tokens.end());
    if (is_causal && !labels.empty()) {
      scored.push_back(0);
      if (labels.back() != no_label) ids.push_back(labels.back());
    }
    for (const int32_t target : labels) scored.push_back(target != no_label ? 1 : 0);
    scored.resize(ids.size());
  }
};

ShownSample shown_row(const Batch& batch, const DataOptions& data) {
  ShownSample sample{.label = batch.classes.empty() ? no_label : batch.classes[0]};
  // The breaks of a stream with document masks lie inside one text.
  std::vector<int32_t> ends = data.pairs ? batch.breaks[0] : std::vector<int32_t>();
  ends.push_back(batch.lengths[0]);
  int32_t start = 0;
  for (const int32_t end : ends) {
    sample.add(std::span(batch.tokens).subspan(start, end - start),
               std::span(batch.labels).subspan(start, end - start), data.task == ModelTask::causal);
    start = end;
  }
  return sample;
}

ShownSample shown_validation_sample(const Source& source, int64_t index, const DataOptions& data) {
  if (!source.is_multiple_choice()) {
    Batch batch = empty_batch(1, data);
    source.read(index, index, batch, 0);
    return shown_row(batch, data);
  }
  const Choices item = source.read_choices(index);
  ShownSample sample{.label = item.label};
  for (const Sequence& choice : item.choices) sample.add(choice.tokens, choice.labels, true);
  return sample;
}

class SamplePrinter {
 public:
  SamplePrinter(const DataOptions& data, bool as_json) : data_(data), as_json_(as_json) {
    const TokenizerFiles files = as_json ? TokenizerFiles() : tokenizer_in_effect(data);
    if (has_vocabulary(files)) tokenizer_.emplace(files);
  }

  int64_t printed() const { return printed_; }
  void print(const ShownSample& sample) {
    ++printed_;
    print_result(as_json_ ? json_line(sample) : heading(sample) + marked_text(sample));
  }

 private:
  static std::string json_line(const ShownSample& sample) {
    nlohmann::ordered_json line{{"ids", sample.ids}, {"scored", sample.scored}};
    if (sample.starts.size() > 1) line["starts"] = sample.starts;
    if (sample.label != no_label) line["label"] = sample.label;
    return line.dump() + '\n';
  }

  std::string heading(const ShownSample& sample) const {
    const std::string detail =
        data_.task == ModelTask::classify ? "class " + data_.class_names.at(sample.label)
        : sample.label != no_label        ? fmt::format("choice {} is right", sample.label)
                                   : fmt::format("{} scored", std::ranges::count(sample.scored, 1));
    return fmt::format("== sample {}: {}, {}\n", printed_,
                       format_count(std::ssize(sample.ids), "token"), escaped(detail));
  }

  std::string marked_text(const ShownSample& sample) const {
    std::string text;
    for (size_t index = 0; index < sample.starts.size(); ++index) {
      const bool is_last = index + 1 == sample.starts.size();
      if (sample.starts.size() > 1) {
        text += sample.label != no_label ? fmt::format("-- choice {}\n", index)
                : is_last                ? "-- rejected\n"
                                         : "-- chosen\n";
      }
      text += marked(sample, sample.starts[index],
                     is_last ? sample.ids.size() : sample.starts[index + 1]);
    }
    return text + '\n';
  }

  /// Without a tokenizer, it shows the ids.
  std::string marked(const ShownSample& sample, size_t start, size_t end) const {
    std::optional<TextStream> stream;
    if (tokenizer_) stream.emplace(*tokenizer_);
    std::string text;
    for (size_t at = start; at < end; ++at) {
      const bool is_scored = sample.scored[at] != 0;
      if (!stream && at > start) text += ' ';
      if (is_scored && (at == start || sample.scored[at - 1] == 0)) text += "⟦";
      text += stream ? stream->push(sample.ids[at]) : std::to_string(sample.ids[at]);
      if (stream && at + 1 == end) text += stream->finish();
      if (is_scored && (at + 1 == end || sample.scored[at + 1] == 0)) text += "⟧";
    }
    return escaped(text.ends_with('\n') ? text : text + '\n');
  }

  const DataOptions& data_;
  bool as_json_;
  std::optional<Tokenizer> tokenizer_;
  int64_t printed_ = 0;
};

/// The samples do not depend on the layout or the weights, so this needs neither.
Settings settings_for_data(const Arguments& arguments) {
  Settings deck = read_deck(arguments.operands[0], arguments.overrides);
  require_model(deck);
  if (!arguments.has("valid")) require_key(deck, "data.train");
  if (arguments.has("valid") && !deck.data.validates()) require_key(deck, "data.valid");
  check_output_folder(deck.data.cache_folder, "data.cache");
  deck.layout = {};
  deck.memory = {};
  std::filesystem::path path = starting_model(deck);
  if (path_exists(path / "config.json")) path /= "config.json";
  const OpenModel model(open_model(path), deck.model);
  return complete_settings(std::move(deck), model, 1);
}

/// `earlier` is the checkpoint whose data position the run takes over, if there is one.
void show_training(const DataOptions& data, const Checkpoint* earlier, int64_t samples,
                   SamplePrinter& printer) {
  TrainingStream stream(data, {}, earlier != nullptr ? Fingerprints::taken : Fingerprints::skipped);
  if (earlier != nullptr) {
    CheckpointState state = earlier->state();
    migrate_position(state, earlier->folder(), data, stream);
    stream.take_over(state.data_position);
  }
  for (const std::string& note : stream.notes()) print_note(note);
  while (printer.printed() < samples) printer.print(shown_row(stream.next(), data));
}

void show_validation(const DataOptions& data, int64_t samples, SamplePrinter& printer) {
  TextCache cache(data);
  for (const Source& source : open_sources(validation_sources(data), data, Split::valid, cache)) {
    std::vector<std::string> notes;
    source.add_notes(notes);
    for (const std::string& note : notes) print_note(note);
    for (int64_t index = 0; index < source.samples() && printer.printed() < samples; ++index) {
      printer.print(shown_validation_sample(source, index, data));
    }
  }
}

void show_data(const Arguments& arguments) {
  const int64_t samples = arguments.count("samples").value_or(default_shown_samples);
  const bool valid = arguments.has("valid");
  const Settings settings = settings_for_data(arguments);
  DataOptions data = settings.data;
  data.skip_steps = {};
  const std::filesystem::path& before =
      settings.run.from.empty() ? data.continue_from : settings.run.from;
  const auto checkpoint = before.empty() ? nullptr : open_checkpoint(before);
  if (checkpoint) {
    data.takes_every_row = parse_position(checkpoint->state().data_position, 1).takes_every_row;
    adopt_saved_chat(data, checkpoint->state());
  }
  data.found = parse_found_sources(describe_found_sources(data, !valid));
  for (const auto* sources : {&data.found->train, &data.found->valid}) {
    for (const std::filesystem::path& file : content_files(*sources, /*text=*/true)) {
      data.file_hashes[file] = hash_file(file, data.file_hashes);
    }
  }
  prepare_data(data,
               {.train = !valid, .log = [](const std::string& line) { log_line(stderr, line); }});

  SamplePrinter printer(data, arguments.has("json"));
  if (valid) return show_validation(data, samples, printer);
  show_training(data, checkpoint.get(), samples, printer);
}

}  // namespace

Command show_data_command() {
  return {.name = "show-data",
          .operands = {"DECK"},
          .summary = "Show the first samples, and what is scored in them.",
          .details =
              "Prints samples in the order of training, decoded, with the scored spans between "
              "⟦ and ⟧. Text is tokenised into data.cache, where weft train then finds it.\n"
              "With --json, each sample is a line with its ids, and with scored, which is 1 for "
              "each id that is a target.",
          .flags = {{"samples", "N", "How many samples to show (default: 5)."},
                    {"valid", "", "Show the validation samples instead."},
                    {"json", "", "Print ids instead of text."}},
          .takes_overrides = true,
          .run = show_data};
}

}  // namespace weft
