#include "data/validation_set.h"

#include "data/masking.h"
#include "data/source.h"

namespace weft {

struct ValidationSet::Impl {
  DataOptions options;
  std::vector<Source> sources;
  std::optional<Masking> masking;
  bool has_weights = false;
};

ValidationSet::ValidationSet(const DataOptions& options)
    : impl_(std::make_unique<Impl>(Impl{.options = options})) {
  const std::vector<SourcePaths> paths = find_sources(options.valid, "data.valid");
  if (paths.empty()) return;
  TextCache cache(impl_->options);
  impl_->sources = open_sources(paths, impl_->options, Tail::kept, cache);
  impl_->has_weights = paths[0].weight.has_value();
  if (options.task == ModelTask::masked) {
    impl_->masking.emplace(options, cache.tokenizer(), DrawPurpose::validation_mask);
  }
}

ValidationSet::~ValidationSet() = default;

int64_t ValidationSet::count() const {
  int64_t samples = 0;
  for (const Source& source : impl_->sources) samples += source.samples();
  return samples;
}

Batch ValidationSet::read(int64_t first, int64_t samples) const {
  Batch batch = empty_batch(samples, impl_->options);
  int64_t row = 0;
  int64_t sample = first;  // Counted from the start of the current source.
  for (const Source& source : impl_->sources) {
    for (; row < samples && sample < source.samples(); ++row, ++sample) {
      source.read(sample, batch, row);
      if (impl_->masking) impl_->masking->apply(source.tokens(), sample, batch, row);
    }
    sample -= source.samples();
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
