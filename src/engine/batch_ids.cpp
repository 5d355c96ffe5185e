#include "engine/batch_ids.h"

#include <algorithm>
#include <vector>

namespace weft {
namespace {

static_assert(padding_token == -1 && no_label == -1);

// cuDNN needs its tensors to be 16-byte aligned, which is this many ids.
constexpr int64_t alignment = 4;

/// Copies this context rank's slice of one micro-batch's tokens or labels to `out`.
void lay_out(const RowLayout& rows, const int32_t* samples, const Tensor& out) {
  const int64_t real = std::min(rows.sample_rows, rows.length - rows.first_position);
  for (int64_t sample = 0; sample < rows.samples && real > 0; ++sample) {
    std::copy_n(samples + sample * rows.length + rows.first_position, real,
                out.as<int32_t>() + sample * rows.sample_rows);
  }
}

}  // namespace

BatchIds::BatchIds(const ModelContext& context, int64_t micro_batches)
    : context_(context), places_(context) {
  MicroBatch unused;
  const int64_t cols = carve({}, unused);
  staged_ = context.compute.device().arena(Space::host).allocate(DType::i32, micro_batches, cols);
  ids_ = context.compute.allocate(DType::i32, micro_batches, cols);
}

int64_t BatchIds::carve(const Tensor& row, MicroBatch& micro) const {
  int64_t taken = 0;
  const auto take = [&](int64_t count) {
    const Tensor run = row ? row.col_range(taken, count) : Tensor{};
    taken += round_up(count, alignment);
    return run;
  };
  const RowLayout& rows = context_.rows;
  const ModelConfig& config = context_.config;
  micro.tokens = take(rows.all_rows);
  if (config.task == ModelTask::classify) {
    micro.pooled = {take(rows.samples), take(rows.samples), take(rows.own_rows)};
  } else {
    micro.labels = take(rows.all_rows);
  }
  if (config.token_types > 0) micro.token_types = take(rows.own_rows);
  if (config.bidirectional) micro.lengths = take(rows.samples);
  return taken;
}

void BatchIds::upload(const Batch& batch, std::span<MicroBatch> micro_batches) const {
  for (int64_t index = 0; index < std::ssize(micro_batches); ++index) {
    carve(ids_.row_range(index, 1), micro_batches[index]);
    micro_batches[index].places = places_;
    if (context_.compute.device().dry()) continue;
    const Tensor row = staged_.row_range(index, 1);
    std::fill_n(row.as<int32_t>(), row.cols, -1);
    MicroBatch staged;
    carve(row, staged);
    write(batch, index * context_.rows.samples, staged);
  }
  context_.compute.transfer(staged_, ids_);
}

void BatchIds::write(const Batch& batch, int64_t first_sample, const MicroBatch& staged) const {
  const RowLayout& rows = context_.rows;
  const int64_t first_id = first_sample * rows.length;
  lay_out(rows, &batch.tokens[first_id], staged.tokens);
  if (staged.labels) lay_out(rows, &batch.labels[first_id], staged.labels);
  if (staged.pooled.rows) write_pooled(batch, first_sample, staged.pooled);
  if (staged.token_types) write_token_types(batch, first_sample, staged.token_types);
  if (staged.lengths) {
    std::copy_n(&batch.lengths[first_sample], rows.samples, staged.lengths.as<int32_t>());
  }
}

void BatchIds::write_token_types(const Batch& batch, int64_t first_sample,
                                 const Tensor& out) const {
  const RowLayout& rows = context_.rows;
  for (int64_t own_row = 0; own_row < rows.own_rows; ++own_row) {
    const int64_t row = rows.first_own_row + own_row;
    const int64_t position = rows.position(row);
    if (position < 0) continue;
    const int64_t sample = first_sample + row / rows.sample_rows;
    out.as<int32_t>()[own_row] =
        batch.token_types.empty() ? 0 : batch.token_types[sample * rows.length + position];
  }
}

void BatchIds::write_pooled(const Batch& batch, int64_t first_sample,
                            const PooledTokens& out) const {
  const RowLayout& rows = context_.rows;
  for (int64_t sample = 0; sample < rows.samples; ++sample) {
    const int64_t length = batch.lengths[first_sample + sample];
    const int64_t place = (context_.config.bidirectional ? 0 : length - 1) - rows.first_position;
    if (length == 0 || place < 0 || place >= rows.sample_rows) continue;
    const int64_t own_row = sample * rows.sample_rows + place - rows.first_own_row;
    if (own_row < 0 || own_row >= rows.own_rows) continue;
    out.rows.as<int32_t>()[sample] = narrow<int32_t>(own_row);
    out.classes.as<int32_t>()[sample] = batch.classes[first_sample + sample];
    out.samples.as<int32_t>()[own_row] = narrow<int32_t>(sample);
  }
}

EvenPlaces::EvenPlaces(const ModelContext& context) {
  const RowLayout& rows = context.rows;
  Stream& compute = context.compute;
  storage_ = compute.allocate(DType::i32, 1, rows.all_rows + rows.own_rows + rows.samples + 1);
  positions = storage_.col_range(0, rows.all_rows);
  samples = storage_.col_range(rows.all_rows, rows.own_rows);
  starts = storage_.col_range(rows.all_rows + rows.own_rows, rows.samples + 1);
  if (compute.device().dry()) return;

  std::vector<int32_t> values;
  values.reserve(storage_.cols);
  const auto append = [&](int64_t value) { values.push_back(narrow<int32_t>(value)); };
  for (int64_t row = 0; row < rows.all_rows; ++row) append(rows.position(row));
  for (int64_t row = 0; row < rows.own_rows; ++row) {
    append(std::min((rows.first_own_row + row) / rows.sample_rows, rows.samples - 1));
  }
  for (int64_t sample = 0; sample <= rows.samples; ++sample) {
    append(std::clamp<int64_t>(sample * rows.sample_rows - rows.first_own_row, 0, rows.own_rows));
  }
  compute.transfer(Tensor::over(values.data(), DType::i32, 1, storage_.cols), storage_);
  compute.synchronize();
}

}  // namespace weft
