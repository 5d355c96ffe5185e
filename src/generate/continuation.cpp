#include "generate/continuation.h"

#include "kernels/elementwise.h"
#include "memory/fillers.h"

namespace weft {

Continuation::Continuation(const ModelConfig& config, TensorSource& weights, DType precision,
                           int64_t tokens, Device& device)
    : options_{.config = config, .precision = precision, .sequence_length = tokens},
      context_(make_context(options_, 0, device, network_)),
      model_(context_),
      store_(model_.parameters().units(), {.dtype = precision}, device, network_, context_.mesh),
      cache_(context_.compute, config, precision, tokens) {
  context_.kv_cache = &cache_;
  store_.fill(Field::master, source_filler(context_.compute, weights));
  store_.share_weights();
}

std::vector<float> Continuation::feed(std::span<const int32_t> tokens) {
  const int64_t count = std::ssize(tokens);
  expect(count == 1 || (count > 1 && fed_ == 0), "a prompt, and then single tokens");
  Stream& compute = context_.compute;
  const std::vector<int>& units = model_.units_of(0);

  move_to(fed_, count);
  const Buffer ids = upload({tokens.begin(), tokens.end()});
  const EvenPlaces places(context_);
  Buffer hidden;
  for (const int unit : std::span(units).first(units.size() - 1)) {
    hidden = run(unit, {.training = false, .tokens = ids, .places = places}, std::move(hidden));
  }
  fed_ += count;

  // Only the last token's logits are needed, and it has no label.
  move_to(fed_ - 1, 1);
  Buffer last = context_.allocate(1, hidden.cols);
  kernels::copy(compute, hidden.row_range(count - 1, 1), last);
  const Buffer label = upload({no_label});
  const Buffer logits = compute.allocate(DType::fp32, 1, options_.config.vocabulary);
  run(units.back(), {.training = false, .labels = label, .logits = logits}, std::move(last));

  std::vector<float> values(logits.cols);
  compute.transfer(logits, Tensor::over(values.data(), DType::fp32, 1, logits.cols));
  compute.synchronize();
  return values;
}

void Continuation::move_to(int64_t first_token, int64_t tokens) {
  context_.rows = RowLayout(context_.mesh, 1, tokens);
  context_.rows.cached = first_token;
}

Buffer Continuation::upload(std::vector<int32_t> ids) const {
  Buffer on_device = context_.compute.allocate(DType::i32, 1, std::ssize(ids));
  context_.compute.transfer(Tensor::over(ids.data(), DType::i32, 1, on_device.cols), on_device);
  context_.compute.synchronize();
  return on_device;
}

Buffer Continuation::run(int unit, const MicroBatch& batch, Buffer input) {
  store_.acquire({.unit = unit});
  Buffer output = model_.unit(unit).forward(batch, std::move(input)).output;
  store_.release({.unit = unit});
  return output;
}

}  // namespace weft
