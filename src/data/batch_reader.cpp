#include "data/batch_reader.h"

#include <algorithm>

#include "io/text_file.h"

namespace weft {
namespace {

/// Token files need no tokenizer, so the end token may also come from an id or from config.json.
int32_t document_end_token(const DataOptions& options, TextCache& cache) {
  const std::string& eos = options.eos;
  std::optional<int32_t> token;
  if (!options.tokenizer.empty() || options.model_tokenizer.contains("tokenizer.json")) {
    token = cache.tokenizer().end_token(eos);
  } else if (!eos.empty()) {
    const std::optional<int32_t> id = as_number<int32_t>(eos);
    token = id && *id >= 0 ? id : cache.tokenizer().end_token(eos);
  }
  if (!token && options.tokenizer.empty()) token = options.model_end_token;
  if (!token) refuse_without_end_token("data.document-mask");
  if (*token >= options.vocabulary) {
    refuse_token("the end token", std::to_string(*token), options.vocabulary);
  }
  return *token;
}

}  // namespace

BatchReader::BatchReader(const DataOptions& options, std::span<const Source> sources,
                         TextCache& cache)
    : options_(&options),
      packs_(options.document_mask || !std::ranges::all_of(sources, &Source::is_stream)) {
  if (options.document_mask && std::ranges::any_of(sources, &Source::is_stream)) {
    end_token_ = document_end_token(options, cache);
  }
}

Batch BatchReader::read(std::span<const SampleAddress> step, const BatchShare& share) const {
  const bool packs = packs_ && share.pack.tokens > 0;
  std::vector<int64_t> lengths;
  lengths.reserve(step.size());
  for (const SampleAddress& address : step) {
    lengths.push_back(packs_ ? address.source->length(address.sample) : 0);
  }
  Deal deal = packs ? deal_packs(lengths, share) : deal_in_order(std::ssize(step), share);

  int64_t longest = packs ? 1 : options_->sequence_length;
  for (const int64_t index : deal.samples) longest = std::max(longest, lengths[index]);
  Batch batch = empty_batch(std::ssize(deal.samples), *options_, longest);
  for (int64_t row = 0; row < batch.samples; ++row) {
    const auto& [source, sample, mask_number] = step[deal.samples[row]];
    source->read(sample, mask_number, batch, row);
    if (end_token_ && source->is_stream()) break_after_documents(batch, row);
  }
  batch.deal = std::move(deal);
  return batch;
}

void BatchReader::break_after_documents(Batch& batch, int64_t row) const {
  const bool is_masked = options_->task == ModelTask::masked;
  for (int32_t position = 0; position + 1 < batch.lengths[row]; ++position) {
    const int64_t at = row * batch.length + position;
    // Where masking may have replaced a token, the label is the real one.
    const bool was_selected = is_masked && batch.labels[at] != no_label;
    if ((was_selected ? batch.labels : batch.tokens)[at] == end_token_) {
      batch.breaks[row].push_back(position + 1);
    }
  }
}

}  // namespace weft
