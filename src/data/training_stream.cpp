#include "data/training_stream.h"

#include <algorithm>
#include <cmath>

#include "data/position.h"

namespace weft {

TrainingStream::TrainingStream(DataOptions options, const BatchShare& share,
                               Fingerprints fingerprints)
    : options_(std::move(options)),
      share_(share),
      mixture_{.takes_every_row = options_.takes_every_row,
               .shuffle = options_.shuffle,
               .seed = options_.seed} {
  expect(share.rank >= 0 && share.rank < share.ranks, "a share of one of the ranks");
  TextCache cache(options_);
  const std::vector<SourcePaths> paths = training_sources(options_);
  sources_ = open_sources(paths, options_, Split::train, cache);
  reader_ = BatchReader(options_, sources_, cache);
  mixture_.one_after_another = !options_.shuffle && !paths[0].weight;
  for (size_t i = 0; i < sources_.size(); ++i) {
    const Source& source = sources_[i];
    mixture_.sources.push_back(
        {.name = source.name(),
         .fingerprint = fingerprints == Fingerprints::taken ? source.fingerprint() : "",
         .samples = source.samples(),
         .weight = paths[i].weight.value_or(static_cast<double>(source.samples())),
         .window = source.is_stream() ? options_.sequence_length : 0});
  }
}

Batch TrainingStream::next() {
  if (!ahead_.valid()) read_ahead();
  Step step = ahead_.get();
  mixture_ = std::move(step.mixture_after);
  addresses_ = std::move(step.addresses);
  read_ahead();
  return std::move(step.batch);
}

std::function<Batch()> TrainingStream::preview() const {
  return [this, mixture = mixture_]() mutable {
    Step step = read_step(mixture);
    mixture = std::move(step.mixture_after);
    return std::move(step.batch);
  };
}

void TrainingStream::read_ahead() {
  ahead_ = std::async(std::launch::async, [this, from = mixture_] { return read_step(from); });
}

std::vector<SampleAddress> TrainingStream::pick_step(Mixture& mixture) const {
  const std::vector<Pick> picks = mixture.next_step(share_.global_batch, options_.skip_steps,
                                                    most_samples_, options_.batch_ramp);
  std::vector<SampleAddress> addresses;
  addresses.reserve(picks.size());
  for (const Pick& pick : picks) {
    addresses.push_back({&sources_[pick.source], mixture.sample_of(pick), pick.number});
  }
  return addresses;
}

TrainingStream::Step TrainingStream::read_step(const Mixture& from) const {
  Step step{.mixture_after = from};
  step.addresses = pick_step(step.mixture_after);
  step.batch = reader_.read(step.addresses, share_);
  return step;
}

std::string TrainingStream::describe_sample(int64_t index) const {
  const SampleAddress& address = addresses_.at(index);
  return fmt::format("sample {} of {}", address.sample, address.source->name());
}

std::string TrainingStream::position() const { return save_position(mixture_); }

void TrainingStream::restore(const std::string& position) {
  ahead_ = {};
  restore_notes_ = carry_over(parse_position(position, share_.global_batch), mixture_);
}

void TrainingStream::take_over(const std::string& position) {
  restore(save_position(for_new_run(parse_position(position, share_.global_batch), mixture_)));
}

int64_t TrainingStream::end_after(double epochs) {
  const double samples = epochs * static_cast<double>(samples_per_epoch());
  if (samples > 1e15) refuse("train.epochs={} makes {:g} samples. Lower it", epochs, samples);
  // A fraction of a sample counts as one, but in binary 1.1 times 10 is a hair above 11.
  most_samples_ = static_cast<int64_t>(std::ceil(samples * (1 - 4e-16)));
  return step_after(most_samples_ - mixture_.samples);
}

int64_t TrainingStream::step_after(int64_t further_samples) const {
  return options_.batch_ramp.step_after(mixture_.steps, further_samples, share_.global_batch);
}

double TrainingStream::mean_length() const {
  double mean = 0;
  const std::vector<SourceSummary> summaries = sources();
  for (size_t i = 0; i < sources_.size(); ++i) {
    // Evenly spaced rows stand for a large source.
    constexpr int64_t most_measured = 4096;
    const int64_t count = std::min(summaries[i].samples, most_measured);
    double sum = 0;
    for (int64_t n = 0; n < count; ++n) {
      sum += static_cast<double>(sources_[i].length(start_of_part(n, count, summaries[i].samples)));
    }
    mean += summaries[i].weight * sum / static_cast<double>(count);
  }
  return std::max(mean, 1.0);
}

int64_t TrainingStream::step_that_reaches(int64_t tokens, int64_t tokens_so_far) const {
  if (std::ranges::all_of(sources_, &Source::is_stream)) {
    return step_after(divide_up(tokens - tokens_so_far, options_.sequence_length));
  }
  // Reading a row's length takes microseconds, and every start would read all of them.
  constexpr double most_counted_samples = 2e6;
  const double samples = static_cast<double>(tokens) / mean_length();
  if (samples > most_counted_samples) return step_after(std::llround(samples) - mixture_.samples);

  Mixture mixture = mixture_;
  while (tokens_so_far < tokens) {
    for (const SampleAddress& address : pick_step(mixture)) {
      tokens_so_far += std::max<int64_t>(address.source->length(address.sample), 1);
    }
  }
  return mixture.steps;
}

int64_t TrainingStream::samples_per_epoch() const {
  int64_t samples = 0;
  for (const MixedSource& source : mixture_.sources) {
    if (source.weight > 0) samples += source.samples;
  }
  return samples;
}

std::vector<SourceSummary> TrainingStream::sources(int64_t further_steps) const {
  const double further =
      std::min(options_.batch_ramp.samples_in(mixture_.steps, further_steps, share_.global_batch),
               static_cast<double>(most_samples_ - mixture_.samples));
  double total_weight = 0;
  for (const MixedSource& source : mixture_.sources) total_weight += source.weight;
  std::vector<SourceSummary> summaries;
  for (size_t i = 0; i < sources_.size(); ++i) {
    const MixedSource& source = mixture_.sources[i];
    const double weight = source.weight / total_weight;
    const double taken = static_cast<double>(source.taken) + weight * further;
    summaries.push_back({source.name, source.fingerprint, source.samples, sources_[i].tokens(),
                         weight, taken / static_cast<double>(source.samples)});
  }
  return summaries;
}

std::vector<int64_t> TrainingStream::turn_ends() const {
  std::vector<int64_t> tokens;
  for (const Source& source : sources_) {
    if (const int64_t token = source.counts().turn_end; token >= 0) tokens.push_back(token);
  }
  return tokens;
}

std::vector<std::string> TrainingStream::notes() const {
  std::vector<std::string> notes = restore_notes_;
  for (const Source& source : sources_) source.add_notes(notes);
  const StepRange& skip = options_.skip_steps;
  if (skip.first <= skip.last && skip != mixture_.skipped) {
    notes.push_back(skip.last > mixture_.steps
                        ? fmt::format("the batches of steps {} to {} will be skipped",
                                      std::max(skip.first, mixture_.steps + 1), skip.last)
                        : fmt::format("data.skip-steps has no effect: step {} is past. Resume from "
                                      "a checkpoint before step {} with run.from",
                                      skip.last, skip.first));
  }
  return notes;
}

}  // namespace weft
