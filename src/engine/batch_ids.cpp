#include "engine/batch_ids.h"

#include <algorithm>
#include <numeric>

#include "engine/engine.h"

namespace weft {
namespace {

static_assert(padding_token == -1 && no_label == -1);

// cuDNN needs its tensors to be 16-byte aligned, which is this many ids.
constexpr int64_t alignment = 4;

/// One sequence of a pack.
struct PackSegment {
  int32_t start = 0;   ///< Its place in the pack.
  int32_t length = 0;  ///< The number of tokens.
  int32_t sample = 0;  ///< Counted from the pack's first.
  int32_t number = 0;  ///< What dropout knows it by.
  int64_t source = 0;  ///< The index of its first token in the batch.
};

std::vector<PackSegment> segments_of(const Batch& batch, int64_t micro_batch) {
  // A sample's first sequence has the sample's own number. An odd stride spreads the others' far
  // apart, so that no two sequences of a step share their dropout masks.
  constexpr uint32_t number_stride = 0x9e3779b1;
  std::vector<PackSegment> segments;
  int32_t start = 0;
  const int64_t first = batch.deal.starts[micro_batch];
  for (int64_t row = first; row < batch.deal.starts[micro_batch + 1]; ++row) {
    auto number = static_cast<uint32_t>(batch.deal.samples[row]);
    int32_t offset = 0;
    const auto end_at = [&](int32_t end) {
      segments.push_back({start + offset, end - offset, narrow<int32_t>(row - first),
                          static_cast<int32_t>(number), row * batch.length + offset});
      number += number_stride;
      offset = end;
    };
    if (!batch.breaks.empty()) std::ranges::for_each(batch.breaks[row], end_at);
    end_at(batch.lengths[row]);
    start += batch.lengths[row];
  }
  return segments;
}

std::span<int32_t> ids_in(const Tensor& staged) {
  return {staged.as<int32_t>(), static_cast<size_t>(staged.size())};
}

}  // namespace

/// Writes one micro-batch's ids into host memory that holds -1 everywhere.
class BatchIds::Writer {
 public:
  Writer(const ModelContext& context, const Batch& batch)
      : context_(context), rows_(context.rows), batch_(batch), places_(rows_.all_rows, -1) {
    // The GPU waits for this, so later samples reuse the first's positions, which take divisions.
    for (int64_t row = 0; row < rows_.token_rows; ++row) {
      if (row < rows_.sample_rows) {
        places_[row] = rows_.position(row);
      } else if (const int64_t earlier = places_[row - rows_.sample_rows]; earlier >= 0) {
        places_[row] = earlier + rows_.length;
      }
    }
  }

  /// Returns the number of rows that the head has to multiply, if it may skip any.
  int64_t write(int64_t micro_batch, std::span<const PackSegment> segments,
                const MicroBatch& staged) {
    first_ = batch_.deal.starts[micro_batch];
    samples_ = batch_.deal.starts[micro_batch + 1] - first_;
    sources_.assign(rows_.all_rows, -1);
    staged.places.segments ? place_pack(segments, staged.places) : place_padded_samples();
    gather(batch_.tokens, 0, staged.tokens);
    gather(batch_.labels, 0, staged.labels);
    if (batch_.token_types.empty()) {
      std::ranges::fill(ids_in(staged.token_types), 0);
    } else {
      gather(batch_.token_types, rows_.first_own_row, staged.token_types);
    }
    if (staged.lengths) {
      std::ranges::fill(ids_in(staged.lengths), 0);
      std::copy_n(batch_.lengths.begin() + first_, samples_, staged.lengths.as<int32_t>());
    }
    if (staged.pooled.rows) write_pooled(staged.pooled);
    return staged.scored.rows ? write_scored(staged.labels, staged.scored) : 0;
  }

 private:
  void place_padded_samples() {
    expect(batch_.length == rows_.length && samples_ <= rows_.samples,
           "samples that are padded to the full length");
    for (int64_t row = 0; row < rows_.all_rows; ++row) {
      if (places_[row] < 0 || places_[row] >= samples_ * batch_.length) continue;
      sources_[row] = first_ * batch_.length + places_[row];
    }
  }

  void place_pack(std::span<const PackSegment> segments, const RowPlaces& out) {
    const int32_t end = segments.empty() ? 0 : segments.back().start + segments.back().length;
    expect(end <= rows_.length && std::ssize(segments) <= out.segment_numbers.size() &&
               samples_ < out.starts.size(),
           "a pack to hold its samples");
    std::ranges::fill(ids_in(out.segment_starts), end);
    std::vector<int32_t> segment_at(end);
    for (int32_t index = 0; index < std::ssize(segments); ++index) {
      const PackSegment& segment = segments[index];
      ids_in(out.segment_starts)[index] = segment.start;
      ids_in(out.segment_numbers)[index] = segment.number;
      std::fill_n(segment_at.begin() + segment.start, segment.length, index);
    }

    const std::span<int32_t> starts = ids_in(out.starts);
    std::ranges::fill(starts, 0);
    std::ranges::fill(ids_in(out.samples), 0);
    for (int64_t row = 0; row < rows_.all_rows; ++row) {
      const int64_t place = places_[row];
      if (place < 0 || place >= end) continue;
      const PackSegment& segment = segments[segment_at[place]];
      sources_[row] = segment.source + place - segment.start;
      ids_in(out.positions)[row] = static_cast<int32_t>(place - segment.start);
      ids_in(out.segments)[row] = segment_at[place];
      ids_in(out.all_numbers)[row] = segment.number;
      const int64_t own_row = row - rows_.first_own_row;
      if (own_row < 0 || own_row >= rows_.own_rows) continue;
      ids_in(out.samples)[own_row] = segment.sample;
      ++starts[segment.sample + 1];
    }
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
  }

  void gather(const std::vector<int32_t>& values, int64_t first_row, const Tensor& out) const {
    const std::span<int32_t> ids = ids_in(out);
    for (int64_t index = 0; index < std::ssize(ids); ++index) {
      if (const int64_t source = sources_[first_row + index]; source >= 0) {
        ids[index] = values[source];
      }
    }
  }

  void write_pooled(const PooledTokens& out) const {
    std::ranges::fill(ids_in(out.positions), 0);
    for (int64_t own_row = 0; own_row < rows_.own_rows; ++own_row) {
      const int64_t source = sources_[rows_.first_own_row + own_row];
      if (source < 0) continue;
      const int64_t row = source / batch_.length;
      const int64_t pooled = context_.config.bidirectional ? 0 : batch_.lengths[row] - 1;
      if (batch_.lengths[row] == 0 || source % batch_.length != pooled) continue;
      const int64_t sample = row - first_;
      ids_in(out.rows)[sample] = narrow<int32_t>(own_row);
      ids_in(out.classes)[sample] = batch_.classes[row];
      ids_in(out.numbers)[sample] = narrow<int32_t>(batch_.deal.samples[row]);
      ids_in(out.samples)[own_row] = narrow<int32_t>(sample);
    }
  }

  int64_t write_scored(const Tensor& labels, const ScoredRows& out) const {
    int32_t count = 0;
    for (int32_t row = 0; row < rows_.all_rows; ++row) {
      if (ids_in(labels)[row] == no_label) continue;
      ids_in(out.rows)[count] = row;
      ids_in(out.labels)[count] = ids_in(labels)[row];
      ids_in(out.slots)[row] = count++;
    }
    return PackLimits{.tokens = rows_.all_rows, .unit = tile_for(rows_.all_rows)}.trimmed(count);
  }

  const ModelContext& context_;
  const RowLayout& rows_;
  const Batch& batch_;
  /// For each row, the place of its token in the micro-batch of all context ranks, or -1.
  std::vector<int64_t> places_;
  std::vector<int64_t> sources_;  ///< For each row, the index of its token in the batch, or -1.
  int64_t first_ = 0;             ///< The micro-batch's first sample in the batch.
  int64_t samples_ = 0;
};

Batch full_batch(const EngineOptions& options, int data_rank, int64_t pack_length) {
  BatchShare share = options.share(data_rank);
  share.global_batch = share.ranks * share.micro_batch * options.micro_batches;
  Batch batch{.length = options.sequence_length, .deal = deal_in_order(share.global_batch, share)};
  batch.samples = std::ssize(batch.deal.samples);
  batch.deal.pack_length = pack_length;
  batch.has_pairs = options.preference_beta.has_value();
  const int64_t sequences = options.sample_sequences;
  const int64_t length = pack_length == 0
                             ? batch.length
                             : std::min(batch.length, pack_length / share.micro_batch / sequences);
  batch.length *= sequences;
  batch.lengths.assign(batch.samples, narrow<int32_t>(length * sequences));
  batch.breaks.resize(batch.samples);
  for (std::vector<int32_t>& breaks : batch.breaks) {
    for (int64_t next = 1; next < sequences; ++next) {
      breaks.push_back(narrow<int32_t>(next * length));
    }
  }
  return batch;
}

Batch full_batch(const EngineOptions& options, int data_rank) {
  return full_batch(options, data_rank, options.packs ? options.pack_limits().tokens : 0);
}

BatchIds::BatchIds(const ModelContext& context, const EngineOptions& options)
    : context_(context),
      pack_samples_(options.pack_limits().samples),
      pack_segments_(options.document_mask ? options.pack_limits().tokens
                                           : pack_samples_ * options.sample_sequences),
      places_(context) {
  MicroBatch unused;
  int64_t cols = carve(context.rows, false, {}, unused);
  if (options.packs || options.packs_validation) {
    const RowLayout pack(context.mesh, 1, options.pack_limits().tokens);
    cols = std::max(cols, carve(pack, true, {}, unused));
  }
  cols *= options.micro_batches;
  staged_ = context.compute.device().arena(Space::host).allocate(DType::i32, 1, cols);
  ids_ = context.compute.allocate(DType::i32, 1, cols);
}

int64_t BatchIds::carve(const RowLayout& rows, bool packed, const Tensor& row,
                        MicroBatch& micro) const {
  int64_t taken = 0;
  const auto take = [&](int64_t count) {
    const Tensor run = row ? row.col_range(taken, count) : Tensor{};
    taken += round_up(count, alignment);
    return run;
  };
  const ModelConfig& config = context_.config;
  const int64_t samples = packed ? pack_samples_ : rows.samples;
  micro.tokens = take(rows.all_rows);
  if (config.task == ModelTask::classify) {
    micro.pooled = {take(samples), take(samples), take(samples), take(samples),
                    take(rows.own_rows)};
  } else {
    micro.labels = take(rows.all_rows);
    if (packed || config.task == ModelTask::masked) {
      micro.scored = {take(rows.all_rows), take(rows.all_rows), take(rows.all_rows)};
    }
  }
  if (config.token_types > 0) micro.token_types = take(rows.own_rows);
  if (packed) {
    micro.places = {.positions = take(rows.all_rows),
                    .samples = take(rows.own_rows),
                    .starts = take(samples + 1),
                    .all_numbers = take(rows.all_rows),
                    .segment_starts = take(pack_segments_ + 1),
                    .segment_numbers = take(pack_segments_),
                    .segments = take(rows.all_rows)};
    if (row)
      micro.places.numbers = micro.places.all_numbers.col_range(rows.first_own_row, rows.own_rows);
  } else {
    micro.places = places_;
    if (config.bidirectional) micro.lengths = take(rows.samples);
  }
  return taken;
}

void BatchIds::upload(const Batch& batch, std::span<MicroBatch> micro_batches) {
  const RowLayout& rows = context_.rows;
  const Deal& deal = batch.deal;
  const bool packed = deal.pack_length > 0;
  MicroBatch staged;
  const int64_t cols = carve(rows, packed, {}, staged);
  std::optional<Writer> writer;
  if (!context_.compute.device().dry()) writer.emplace(context_, batch);
  segment_starts_.assign(micro_batches.size(), {0});

  for (int64_t index = 0; index < std::ssize(micro_batches); ++index) {
    MicroBatch& micro = micro_batches[index];
    carve(rows, packed, ids_.col_range(index * cols, cols), micro);
    const int64_t first = deal.starts[index];
    micro.samples = std::span(deal.samples).subspan(first, deal.starts[index + 1] - first);
    micro.first_sample = packed || micro.samples.empty() ? 0 : micro.samples[0];
    std::vector<PackSegment> segments;
    if (packed) {
      segments = segments_of(batch, index);
      std::vector<int32_t>& starts = segment_starts_[index];
      for (const PackSegment& segment : segments) starts.push_back(segment.start + segment.length);
      if (segments.empty()) starts.push_back(0);
      micro.places.host_segment_starts = starts;
    }
    if (!writer) continue;

    const Tensor row = staged_.col_range(index * cols, cols);
    std::ranges::fill(ids_in(row), -1);
    carve(rows, packed, row, staged);
    const int64_t scored = writer->write(index, segments, staged);
    if (scored == 0 || micro.logits) continue;
    micro.scored.rows = micro.scored.rows.col_range(0, scored);
    micro.scored.labels = micro.scored.labels.col_range(0, scored);
  }
  const int64_t used = cols * std::ssize(micro_batches);
  context_.compute.transfer(staged_.col_range(0, used), ids_.col_range(0, used));
}

EvenPlaces::EvenPlaces(const ModelContext& context) {
  const RowLayout& rows = context.rows;
  Stream& compute = context.compute;
  storage_ = compute.allocate(DType::i32, 1, 2 * rows.all_rows + rows.samples + 1);
  positions = storage_.col_range(0, rows.all_rows);
  all_numbers = storage_.col_range(rows.all_rows, rows.all_rows);
  samples = all_numbers.col_range(rows.first_own_row, rows.own_rows);
  starts = storage_.col_range(2 * rows.all_rows, rows.samples + 1);
  if (compute.device().dry()) return;

  std::vector<int32_t> values;
  values.reserve(storage_.cols);
  const auto append = [&](int64_t value) { values.push_back(narrow<int32_t>(value)); };
  for (int64_t row = 0; row < rows.all_rows; ++row) append(rows.position(row));
  for (int64_t row = 0; row < rows.all_rows; ++row) {
    append(std::min(row / rows.sample_rows, rows.samples - 1));
  }
  for (int64_t sample = 0; sample <= rows.samples; ++sample) {
    append(std::clamp<int64_t>(sample * rows.sample_rows - rows.first_own_row, 0, rows.own_rows));
  }
  compute.transfer(Tensor::over(values.data(), DType::i32, 1, storage_.cols), storage_);
  compute.synchronize();
}

}  // namespace weft
