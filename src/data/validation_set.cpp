#include "data/validation_set.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/hash.h"
#include "data/held_out.h"

namespace weft {
namespace {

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

}  // namespace

ValidationSet::ValidationSet(DataOptions options, std::optional<int64_t> most_samples)
    : options_(std::move(options)) {
  const std::vector<SourcePaths> paths = validation_sources(options_);
  if (paths.empty()) return;
  TextCache cache(options_);
  sources_ = open_sources(paths, options_, Split::valid, cache);
  reader_ = BatchReader(options_, sources_, cache);
  scored_ = scored_counts(sources_, most_samples.value_or(INT64_MAX));
  has_weights_ = paths[0].weight.has_value();
}

int64_t ValidationSet::count() const { return std::reduce(scored_.begin(), scored_.end()); }

SampleAddress ValidationSet::address_of(size_t source, int64_t n) const {
  const int64_t sample =
      sample_in_part(n, scored_[source], sources_[source].samples(), /*stream=*/0);
  return {&sources_[source], sample, sample};
}

std::pair<Batch, int64_t> ValidationSet::read(size_t source, int64_t first,
                                              const BatchShare& share) const {
  const int64_t left = scored_[source] - first;
  const auto length_of = [&](int64_t n) {
    return sources_[source].length(address_of(source, first + n).sample);
  };
  const int64_t taken = packs() ? std::ssize(lengths_that_fit(left, length_of, share))
                                : std::min(left, share.global_batch);
  std::vector<SampleAddress> addresses;
  addresses.reserve(taken);
  for (int64_t n = first; n < first + taken; ++n) addresses.push_back(address_of(source, n));
  return {reader_.read(addresses, share), taken};
}

Batch ValidationSet::read(int64_t first, int64_t samples) const {
  std::vector<SampleAddress> addresses;
  int64_t n = first;  // Counted from the start of the current source.
  for (size_t i = 0; i < sources_.size(); n -= scored_[i++]) {
    for (; std::ssize(addresses) < samples && n < scored_[i]; ++n) {
      addresses.push_back(address_of(i, n));
    }
  }
  return reader_.read(addresses, {.global_batch = samples});
}

std::vector<Choices> ValidationSet::read_choices(size_t source, int64_t first,
                                                 int64_t items) const {
  std::vector<Choices> read;
  for (int64_t n = first; n < std::min(first + items, scored_[source]); ++n) {
    read.push_back(sources_[source].read_choices(address_of(source, n).sample));
  }
  return read;
}

std::string ValidationSet::fingerprint() const {
  Digest digest;
  digest.add(count());
  digest.add(options_.sequence_length);
  for (const Source& source : sources_) digest.add(source.fingerprint());
  return digest.text();
}

std::vector<std::string> ValidationSet::notes() const {
  std::vector<std::string> notes;
  if (has_weights_) {
    notes.emplace_back("the weights of data.valid have no effect: each sample is scored once");
  }
  for (const Source& source : sources_) source.add_notes(notes);
  return notes;
}

}  // namespace weft
