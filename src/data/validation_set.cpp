#include "data/validation_set.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "data/masking.h"
#include "data/source.h"

namespace weft {

namespace {

/// Splits `count` items into `parts` nearly equal ranges, and returns where the nth begins.
int64_t start_of_part(int64_t n, int64_t parts, int64_t count) {
  return count / parts * n + std::min(n, count % parts);
}

/// Divides `most` scored samples among the sources: one each, and the rest in proportion to size.
std::vector<int64_t> scored_counts(const std::vector<Source>& sources, int64_t most) {
  int64_t others = 0;
  for (const Source& source : sources) others += source.samples() - 1;
  int64_t left = std::clamp<int64_t>(most - std::ssize(sources), 0, others);
  std::vector<int64_t> counts;
  for (const Source& source : sources) {
    const int64_t own = source.samples() - 1;
    const int64_t more = own == 0
                             ? 0
                             : std::llround(static_cast<double>(left) * static_cast<double>(own) /
                                            static_cast<double>(others));
    counts.push_back(1 + more);
    left -= more;
    others -= own;
  }
  return counts;
}

/// Picks one sample from the nth of `scored` equal ranges. A fixed stride could alias with the
/// data, for example with classes that alternate.
int64_t scored_sample(int64_t n, int64_t scored, int64_t samples) {
  const int64_t first = start_of_part(n, scored, samples);
  const int64_t size = start_of_part(n + 1, scored, samples) - first;
  return first + static_cast<int64_t>(draw(0, DrawPurpose::order, {n, size, 0, 0})[0] % size);
}

}  // namespace

struct ValidationSet::Impl {
  DataOptions options;
  std::vector<Source> sources;
  std::vector<int64_t> scored;  ///< How many samples of each source are scored.
  std::optional<Masking> masking;
  bool has_weights = false;
};

ValidationSet::ValidationSet(const DataOptions& options, std::optional<int64_t> most_samples)
    : impl_(std::make_unique<Impl>(Impl{.options = options})) {
  const std::vector<SourcePaths> paths = validation_sources(options);
  if (paths.empty()) return;
  TextCache cache(impl_->options);
  impl_->sources = open_sources(paths, impl_->options, Tail::kept, cache);
  impl_->scored = scored_counts(impl_->sources, most_samples.value_or(INT64_MAX));
  impl_->has_weights = paths[0].weight.has_value();
  if (options.task == ModelTask::masked) {
    impl_->masking.emplace(options, cache.tokenizer(), DrawPurpose::validation_mask);
  }
}

ValidationSet::~ValidationSet() = default;

int64_t ValidationSet::count() const {
  return std::reduce(impl_->scored.begin(), impl_->scored.end());
}

Batch ValidationSet::read(int64_t first, int64_t samples) const {
  Batch batch = empty_batch(samples, impl_->options);
  int64_t row = 0;
  int64_t n = first;  // Counted from the start of the current source.
  for (size_t i = 0; i < impl_->sources.size(); n -= impl_->scored[i++]) {
    const Source& source = impl_->sources[i];
    for (; row < samples && n < impl_->scored[i]; ++row, ++n) {
      const int64_t sample = scored_sample(n, impl_->scored[i], source.samples());
      source.read(sample, batch, row);
      if (impl_->masking) impl_->masking->apply(source.tokens(), sample, batch, row);
    }
  }
  return batch;
}

std::vector<std::string> ValidationSet::notes() const {
  std::vector<std::string> notes;
  if (impl_->has_weights) {
    notes.emplace_back("the weights of data.valid have no effect: each sample is scored once");
  }
  for (const Source& source : impl_->sources) {
    for (std::string& note : source.notes()) notes.push_back(std::move(note));
  }
  return notes;
}

}  // namespace weft
