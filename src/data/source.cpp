#include "data/source.h"

#include <algorithm>
#include <cmath>

#include "base/units.h"
#include "io/hash.h"

namespace weft {
namespace {

/// The limit for each of data.train and data.valid, well within the usual 1024 descriptors.
constexpr int64_t max_open_files = 256;

/// The number of extra tokens that a window needs after its inputs, as next-token targets.
int64_t lookahead_of(ModelTask task) { return task == ModelTask::causal ? 1 : 0; }

}  // namespace

Batch empty_batch(int64_t samples, const DataOptions& options, std::optional<int64_t> length) {
  const int64_t longest = options.sequence_length * (options.pairs ? 2 : 1);
  Batch batch{.samples = samples, .length = length.value_or(longest)};
  batch.tokens.assign(samples * batch.length, padding_token);
  batch.labels.assign(samples * batch.length, no_label);
  batch.lengths.assign(samples, 0);
  batch.breaks.resize(samples);
  batch.has_pairs = options.pairs;
  if (options.task == ModelTask::classify) {
    batch.token_types.assign(samples * batch.length, 0);
    batch.classes.assign(samples, no_label);
  }
  return batch;
}

std::vector<Source> open_sources(const std::vector<SourcePaths>& paths, const DataOptions& options,
                                 Split split, TextCache& cache) {
  expect(options.sequence_length > 0 && options.vocabulary > 0, "a sequence length and vocabulary");
  std::vector<Source> sources;
  sources.reserve(paths.size());
  for (const SourcePaths& entry : paths) {
    sources.emplace_back(entry, options, split, cache, max_open_files / std::ssize(paths));
  }
  return sources;
}

Source::Source(const SourcePaths& paths, const DataOptions& options, Split split, TextCache& cache,
               int64_t open_files)
    : options_(options),
      name_(paths.name),
      left_out_(paths.left_out),
      folder_note_(paths.note),
      is_held_out_(paths.is_held_out) {
  if (options.task == ModelTask::masked) {
    masking_.emplace(
        options, cache.tokenizer(),
        split == Split::train ? DrawPurpose::training_mask : DrawPurpose::validation_mask);
  }
  int64_t first = 0;
  for (const FileGroup files : group_files(paths)) {
    Part part = open_part(files, cache);
    if (part.tokens.count == 0) {
      refuse("{} is empty. Remove it, or name only the other files.", part.tokens.name);
    }
    const RowKind kind = part.cached ? part.cached->kind : RowKind::document;
    if (!parts_.empty() && kind != kind_) {
      refuse("{} matches files with different kinds of rows, such as {}. Give each kind an entry.",
             name_, part.tokens.name);
    }
    kind_ = kind;
    const bool stream = is_stream();
    if (std::ssize(parts_) < open_files) part.kept_open = part.open();
    part.first = first;
    part.count = stream ? part.tokens.count : part.cached->rows;
    if (stream && part.cached) {
      const bool has_end = part.cached->end_token >= 0;
      if (!has_end && !files.back().is_last && options.task == ModelTask::causal) {
        refuse_without_end_token(name_);
      }
      // The end token goes between documents, so none is added after the source's last.
      if (files.back().is_last) part.count -= part.cached->ends_with_separator;
    }
    first += part.count;
    tokens_ += stream ? part.count : part.cached->counts.tokens;
    parts_.push_back(std::move(part));
  }
  if (is_multiple_choice() && (split == Split::train || is_held_out_)) {
    refuse("{} has multiple-choice rows, which only validation scores. Name it in data.valid.",
           name_);
  }
  const bool has_rows = std::ranges::any_of(paths.files, &SourceFile::has_rows);
  count_samples(split == Split::valid || (options.takes_every_row && has_rows));
  if (options.valid_fraction > 0 && (split == Split::train || is_held_out_)) hold_out();
}

void Source::hold_out() {
  // A stream's short tail is never held out, since not every run counts it as a sample.
  const int64_t among =
      is_stream() ? (tokens_ - lookahead_of(options_.task)) / options_.sequence_length : samples_;
  if (among < 2) {
    refuse("{} has {}, too few for data.valid-fraction to hold one out. Use data.valid instead.",
           name_, format_count(among, "sample"));
  }
  const int64_t asked = std::llround(options_.valid_fraction * static_cast<double>(among));
  held_out_ = {among, std::clamp<int64_t>(asked, 1, among - 1)};
  samples_ = is_held_out_ ? held_out_.count : samples_ - held_out_.count;
}

int64_t Source::stored_index(int64_t sample) const {
  expect(sample >= 0 && sample < samples_, "a sample inside its source");
  return is_held_out_ ? held_out_.held(sample) : held_out_.kept(sample);
}

Source::Part Source::open_part(FileGroup files, TextCache& cache) const {
  const SourceFile& file = files[0];
  if (file.kind == FileKind::megatron) return {open_megatron(file.path)};
  if (file.kind == FileKind::llm_c) return {open_llm_c(file.path, options_.bare_token_bytes)};
  if (file.kind == FileKind::npy) return {open_npy(file.path, options_.bare_token_bytes)};
  std::optional<CachedText> text = cache.find(files);
  if (!text) refuse_uncached(name_of(files), options_);
  return {std::move(text->values), text->header};
}

void Source::count_samples(bool keeps_tail) {
  if (!is_stream()) {
    samples_ = parts_.back().first + parts_.back().count;
    const RowCounts rows = counts();
    if (rows.unanswered == samples_) {
      refuse("{} has no turn of the assistant to score. Check its roles, or set data.score = all.",
             name_);
    }
    if (rows.unlabelled + rows.unanswered == samples_) {
      refuse("{} has no token to score: every prompt fills data.sequence-length = {}. Raise it.",
             name_, options_.sequence_length);
    }
    return;
  }
  const int64_t length = options_.sequence_length;
  const int64_t lookahead = lookahead_of(options_.task);
  const int64_t inputs = std::max<int64_t>(tokens_ - lookahead, 0);
  samples_ = keeps_tail ? divide_up(inputs, length) : inputs / length;
  if (inputs == 0) refuse("{} is empty: it has {}.", name_, format_count(tokens_, "token"));
  if (samples_ == 0) {
    refuse("{} has {}, and one sample takes {}. Add data, or lower data.sequence-length.", name_,
           format_count(tokens_, "token"), length + lookahead);
  }
}

std::shared_ptr<const File> Source::Part::open() const {
  return kept_open ? kept_open : std::make_shared<const File>(tokens.path);
}

std::string Source::fingerprint() const {
  Digest digest;
  for (const Part& part : parts_) {
    if (part.cached) {
      digest.add(part.cached->digest);
    } else {
      digest.add(static_cast<int64_t>(part.tokens.type));
      digest.add(hash_file(part.tokens.path, options_.file_hashes));
    }
  }
  return digest.text();
}

RowCounts Source::counts() const {
  RowCounts counts;
  for (const Part& part : parts_) {
    if (part.cached) counts += part.cached->counts;
  }
  return counts;
}

void Source::add_notes(std::vector<std::string>& notes) const {
  if (is_held_out_) return;
  const RowCounts counts = this->counts();
  const int64_t stored = samples_ + held_out_.count;
  if (!folder_note_.empty()) notes.push_back(fmt::format("{}: {}", name_, folder_note_));
  if (held_out_.count > 0) {
    notes.push_back(fmt::format("{}: {} of {} held out for validation", name_, held_out_.count,
                                format_count(stored, "sample")));
  }
  if (!left_out_.empty()) {
    notes.push_back(fmt::format(
        "{}: left out of training, because data.valid has {}: {}{}", name_,
        left_out_.size() == 1 ? "it" : "them", left_out_[0].path.string(),
        left_out_.size() == 1 ? "" : fmt::format(" and {} more", left_out_.size() - 1)));
  }
  const int64_t unused = tokens_ - lookahead_of(options_.task) - stored * options_.sequence_length;
  if (is_stream() && unused > tokens_ / 100) {
    notes.push_back(fmt::format("{}: its last {} fill no sample of data.sequence-length = {}",
                                name_, format_count(unused, "token"), options_.sequence_length));
  }
  if (counts.truncated > 0) {
    notes.push_back(fmt::format("{}: {} of {} truncated to data.sequence-length = {}", name_,
                                counts.truncated, format_count(stored, "row"),
                                options_.sequence_length));
  }
  if (counts.unlabelled > 0) {
    notes.push_back(fmt::format(
        "{}: no token is scored in {}, where the prompt alone fills data.sequence-length", name_,
        format_count(counts.unlabelled, "row")));
  }
  if (counts.unanswered > 0) {
    notes.push_back(fmt::format("{}: no token is scored in {} without a turn of the assistant",
                                name_, format_count(counts.unanswered, "conversation")));
  }
  if (counts.hidden_conversations > 0) {
    notes.push_back(fmt::format(
        "{}: \"text\" is used, and not the conversation that the rows have too. For that, set "
        "data.field to messages=messages, conversations=conversations or output=output",
        name_));
  }
  if (counts.unused_labels > 0) {
    notes.push_back(fmt::format("{}: the \"label\" of {} is used only with model.task=classify",
                                name_, format_count(counts.unused_labels, "row")));
  }
}

const Source::Part& Source::part_at(int64_t position) const {
  return *std::partition_point(parts_.begin(), parts_.end(), [&](const Part& part) {
    return part.first + part.count <= position;
  });
}

void Source::read(int64_t sample, int64_t mask_number, Batch& batch, int64_t row) const {
  sample = stored_index(sample);
  is_stream() ? read_window(sample, batch, row) : read_row(sample, batch, row);
  // The mask is keyed by the source's size, because its index changes with the mixture.
  if (masking_) masking_->apply(tokens_, mask_number, batch, row);
}

void Source::read_window(int64_t sample, Batch& batch, int64_t row) const {
  const int64_t lookahead = lookahead_of(options_.task);
  const int64_t first = sample * options_.sequence_length;
  std::vector<int32_t> ids(std::min(options_.sequence_length + lookahead, tokens_ - first));
  for (int64_t done = 0; done < std::ssize(ids);) {
    const Part& part = part_at(first + done);
    const int64_t at = first + done - part.first;
    const int64_t count = std::min(std::ssize(ids) - done, part.count - at);
    part.tokens.read(*part.open(), at, std::span(ids).subspan(done, count), options_.vocabulary);
    done += count;
  }
  const int64_t length = std::ssize(ids) - lookahead;
  batch.lengths[row] = narrow<int32_t>(length);
  std::copy_n(ids.data(), length, &batch.tokens[row * batch.length]);
  if (lookahead > 0) std::copy_n(ids.data() + 1, length, &batch.labels[row * batch.length]);
}

int64_t Source::length(int64_t sample) const {
  sample = stored_index(sample);
  const int64_t window = options_.sequence_length;
  if (is_stream()) return std::min(window, tokens_ - lookahead_of(options_.task) - sample * window);
  const Part& part = part_at(sample);
  return cached_sample_tokens(*part.open(), part.tokens, kind_, sample - part.first);
}

Sample Source::read_sample(int64_t sample) const {
  const Part& part = part_at(sample);
  const int64_t index = sample - part.first;
  Sample stored = read_cached_sample(*part.open(), part.tokens, kind_, index);
  const auto check = [&](const std::vector<int32_t>& ids) {
    for (const int32_t id : ids) {
      if (id < options_.vocabulary) continue;
      refuse_token(fmt::format("{}, row {}", part.tokens.name, index + 1), std::to_string(id),
                   options_.vocabulary);
    }
  };
  for (const Sequence& sequence : stored.sequences) {
    check(sequence.tokens);
    if (kind_ != RowKind::labelled) check(sequence.labels);
  }
  return stored;
}

Choices Source::read_choices(int64_t sample) const {
  Sample stored = read_sample(stored_index(sample));
  return {stored.label, std::move(stored.sequences)};
}

void Source::read_row(int64_t sample, Batch& batch, int64_t row) const {
  const Sample stored = read_sample(sample);
  const bool labelled = kind_ == RowKind::labelled;
  int64_t length = 0;
  for (const Sequence& sequence : stored.sequences) {
    if (&sequence != stored.sequences.data())
      batch.breaks.at(row).push_back(narrow<int32_t>(length));
    int64_t kept = std::ssize(sequence.tokens);
    while (labelled && kept > 1 && sequence.tokens[kept - 1] == options_.pad_token) --kept;
    if (length + kept > batch.length) {
      refuse("the cache of {} is damaged. Remove {}.", name_, options_.cache_folder.string());
    }
    const int64_t at = row * batch.length + length;
    std::copy_n(sequence.tokens.data(), kept, batch.tokens.data() + at);
    std::copy_n(sequence.labels.data(), kept,
                (labelled ? batch.token_types : batch.labels).data() + at);
    length += kept;
  }
  batch.lengths[row] = narrow<int32_t>(length);
  if (labelled) batch.classes[row] = narrow<int32_t>(stored.label);
}

void Source::check_ids(int64_t budget) const {
  constexpr int64_t block = 1 << 16;
  std::vector<int32_t> ids(block);
  for (const Part& part : parts_) {
    if (part.cached && part.cached->counts.highest_id < options_.vocabulary) continue;
    if (!is_stream()) {
      for (int64_t row = 0; row < part.count; ++row) read_sample(part.first + row);
      continue;
    }
    const int64_t count =
        part.cached ? part.count : std::min(part.count, budget / std::ssize(parts_));
    const auto file = part.open();
    for (int64_t at = 0; at < count; at += block) {
      part.tokens.read(*file, at, std::span(ids).first(std::min(block, count - at)),
                       options_.vocabulary);
    }
  }
}

}  // namespace weft
