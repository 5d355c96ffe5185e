#include "data/training_stream.h"

#include <algorithm>
#include <cmath>
#include <future>

#include "data/masking.h"
#include "data/position.h"
#include "data/source.h"

namespace weft {

class TrainingStream::Impl {
 public:
  Impl(DataOptions data_options, const BatchShare& batch_share, Fingerprints fingerprints)
      : options(std::move(data_options)), share(batch_share) {
    expect(share.first >= 0 && share.first + share.count <= share.global_batch,
           "a share inside the global batch");
    TextCache cache(options);
    const std::vector<SourcePaths> paths = training_sources(options);
    sources = open_sources(paths, options, Tail::dropped, cache);
    if (options.task == ModelTask::masked) {
      masking.emplace(options, cache.tokenizer(), DrawPurpose::training_mask);
    }
    mix(paths, fingerprints);
  }

  Batch next() {
    if (!ahead_.valid()) read_ahead();
    Step step = ahead_.get();
    mixture = std::move(step.mixture_after);
    read_ahead();
    return std::move(step.batch);
  }

  void restore(const Mixture& saved) {
    ahead_ = {};
    restore_notes = carry_over(saved, mixture);
  }

  double total_weight() const {
    double total = 0;
    for (const MixedSource& source : mixture.sources) total += source.weight;
    return total;
  }

  const DataOptions options;
  const BatchShare share;
  std::vector<Source> sources;
  std::optional<Masking> masking;
  Mixture mixture;  ///< The state after the last batch that was handed out.
  int64_t most_samples = INT64_MAX;
  std::vector<std::string> restore_notes;

 private:
  struct Step {
    Batch batch;
    Mixture mixture_after;
  };

  void mix(const std::vector<SourcePaths>& paths, Fingerprints fingerprints) {
    mixture.shuffle = options.shuffle;
    mixture.seed = options.seed;
    mixture.one_after_another = !options.shuffle && !paths[0].weight;
    for (size_t i = 0; i < sources.size(); ++i) {
      const Source& source = sources[i];
      mixture.sources.push_back(
          {.name = source.name(),
           .fingerprint = fingerprints == Fingerprints::taken ? source.fingerprint() : "",
           .samples = source.samples(),
           .weight = paths[i].weight.value_or(static_cast<double>(source.samples())),
           .window = source.is_stream() ? options.sequence_length : 0});
    }
  }

  void read_ahead() {
    ahead_ = std::async(std::launch::async, [this, from = mixture] { return read_step(from); });
  }

  Step read_step(const Mixture& from) const {
    Step step{empty_batch(share.count, options), from};
    const std::vector<Pick> picks =
        step.mixture_after.next_step(share.global_batch, options.skip_steps, most_samples);
    for (int64_t row = 0; row < std::min(share.count, std::ssize(picks) - share.first); ++row) {
      const Pick& pick = picks[share.first + row];
      const Source& source = sources[pick.source];
      source.read(from.sample_of(pick), step.batch, row);
      // The mask is keyed by the source's size, because its index changes with the mixture.
      if (masking) masking->apply(source.tokens(), pick.number, step.batch, row);
    }
    return step;
  }

  std::future<Step> ahead_;  ///< Declared last, so that its thread is joined first.
};

TrainingStream::TrainingStream(const DataOptions& options, const BatchShare& share,
                               Fingerprints fingerprints)
    : impl_(std::make_unique<Impl>(options, share, fingerprints)) {}

TrainingStream::~TrainingStream() = default;

Batch TrainingStream::next() { return impl_->next(); }

std::string TrainingStream::position() const { return save_position(impl_->mixture); }

void TrainingStream::restore(const std::string& position) {
  impl_->restore(parse_position(position, impl_->share.global_batch));
}

void TrainingStream::take_over(const std::string& position) {
  impl_->restore(for_new_run(parse_position(position, impl_->share.global_batch), impl_->mixture));
}

int64_t TrainingStream::end_after(double epochs) {
  const double samples = epochs * static_cast<double>(samples_per_epoch());
  if (samples > 1e15) refuse("train.epochs={} makes {:g} samples. Lower it", epochs, samples);
  // A fraction of a sample counts as one, but in binary 1.1 times 10 is a hair above 11.
  impl_->most_samples = static_cast<int64_t>(std::ceil(samples * (1 - 4e-16)));
  const int64_t left = std::max<int64_t>(impl_->most_samples - impl_->mixture.samples, 0);
  return impl_->mixture.steps + divide_up(left, impl_->share.global_batch);
}

int64_t TrainingStream::samples_per_epoch() const {
  int64_t samples = 0;
  for (const MixedSource& source : impl_->mixture.sources) {
    if (source.weight > 0) samples += source.samples;
  }
  return samples;
}

std::vector<SourceSummary> TrainingStream::sources(int64_t further_steps) const {
  const double further =
      std::min(static_cast<double>(further_steps) * static_cast<double>(impl_->share.global_batch),
               static_cast<double>(impl_->most_samples - impl_->mixture.samples));
  const double total_weight = impl_->total_weight();
  std::vector<SourceSummary> summaries;
  for (size_t i = 0; i < impl_->sources.size(); ++i) {
    const MixedSource& source = impl_->mixture.sources[i];
    const double weight = source.weight / total_weight;
    const double taken = static_cast<double>(source.taken) + weight * further;
    summaries.push_back({source.name, source.fingerprint, source.samples,
                         impl_->sources[i].tokens(), weight,
                         taken / static_cast<double>(source.samples)});
  }
  return summaries;
}

std::vector<std::string> TrainingStream::notes() const {
  std::vector<std::string> notes = impl_->restore_notes;
  for (const Source& source : impl_->sources) {
    for (std::string& note : source.notes()) notes.push_back(std::move(note));
  }
  const StepRange& skip = impl_->options.skip_steps;
  if (skip.first <= skip.last && skip != impl_->mixture.skipped) {
    notes.push_back(skip.last > impl_->mixture.steps
                        ? fmt::format("the batches of steps {} to {} will be passed over",
                                      std::max(skip.first, impl_->mixture.steps + 1), skip.last)
                        : fmt::format("data.skip-steps has no effect: step {} is past. Resume from "
                                      "a checkpoint before step {} with run.from",
                                      skip.last, skip.first));
  }
  return notes;
}

}  // namespace weft
