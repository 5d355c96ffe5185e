#include "engine/step.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "engine/balancing_bias.h"

namespace weft {
namespace {

/// A named sum is reported as its mean over one of the batch's counts, times any coefficient.
struct Mean {
  const char* name;
  int64_t BatchCounts::*terms;
  double EngineOptions::*coefficient = nullptr;
};

/// A layer's sum only needs a row here to appear in metrics.jsonl, TensorBoard, the report and the
/// results of validation.
constexpr Mean reported_means[] = {
    {"loss", &BatchCounts::labelled},
    {"accuracy", &BatchCounts::labelled},
    {"reward_margin", &BatchCounts::labelled},
    {"reward_accuracy", &BatchCounts::labelled},
    {"balance_loss", &BatchCounts::samples, &EngineOptions::balance_loss},
    {"z_loss", &BatchCounts::labelled, &EngineOptions::logit_z_loss},
};

}  // namespace

void BatchCounts::add(const Batch& batch) {
  tokens += std::accumulate(batch.lengths.begin(), batch.lengths.end(), int64_t{0});
  labelled += batch.labelled();
  samples += std::ranges::count_if(batch.lengths, [](int32_t length) { return length > 0; });
  for (int64_t row = 0; row < std::ssize(batch.lengths); ++row) {
    int64_t start = 0;
    const auto end_at = [&](int64_t end) {
      squared_lengths += (end - start) * (end - start);
      start = end;
    };
    if (!batch.breaks.empty()) std::ranges::for_each(batch.breaks[row], end_at);
    end_at(batch.lengths[row]);
  }
}

BatchCounts sum_counts(World& world, const Layout& layout, const BatchCounts& own) {
  std::array counts{own.tokens, own.labelled, own.samples, own.alerts, own.squared_lengths};
  world.sum(counts);
  const int readers = layout.ranks() / layout.data;  // This many ranks read each sample.
  return {counts[0] / readers, counts[1] / readers, counts[2] / readers, counts[3],
          counts[4] / readers};
}

void check_token_types(const ModelConfig& config, const Batch& batch) {
  if (config.token_types == 0 || batch.token_types.empty()) return;
  const int32_t highest = std::ranges::max(batch.token_types);
  if (highest < config.token_types) return;
  refuse(
      "the tokenizer gives a text_pair the token type {}, but the model's type_vocab_size is {}. "
      "Join each pair into one text, or use the model's own tokenizer",
      highest, config.token_types);
}

GradientScales gradient_scales(const BatchCounts& counts, double loss_scale,
                               const EngineOptions& options) {
  const auto mean = [&](double coefficient, int64_t terms) {
    return static_cast<float>(coefficient * loss_scale /
                              static_cast<double>(std::max<int64_t>(terms, 1)));
  };
  return {.task = mean(1, counts.labelled),
          .balance = mean(options.balance_loss, counts.samples),
          .z = mean(options.z_loss, counts.tokens),
          .logit_z = static_cast<float>(options.logit_z_loss)};
}

NamedValues sum_metrics(World& world, const EngineOptions& options, const PassSums& own,
                        const BatchCounts& counts, std::vector<double>* expert_loads) {
  // Pipeline stages have different sums, so each value is followed by a flag that says whether this
  // rank has it.
  std::vector<double> values{own.gradient_squares};
  for (const Mean& mean : reported_means) {
    const bool has_it = own.named.contains(mean.name);
    values.insert(values.end(), {has_it ? own.named.at(mean.name) : 0.0, has_it ? 1.0 : 0.0});
  }
  const auto is_reported = [&](const Mean& mean) { return own.named.contains(mean.name); };
  expect(std::ranges::count_if(reported_means, is_reported) == std::ssize(own.named),
         "a row in reported_means for each named sum");
  values.insert(values.end(), own.expert_loads.begin(), own.expert_loads.end());
  world.sum(values);

  auto next = values.begin();
  NamedValues metrics{{"grad_norm", std::sqrt(*next++)}};
  for (const auto& [name, terms, coefficient] : reported_means) {
    const double sum = (coefficient != nullptr ? options.*coefficient : 1) * *next++;
    if (*next++ > 0) metrics[name] = sum / static_cast<double>(counts.*terms);
  }
  if (expert_loads != nullptr) expert_loads->assign(next, values.end());
  if (const MoeConfig& moe = options.config.moe; next != values.end()) {
    metrics["expert_load_max"] = *std::max_element(next, values.end()) *
                                 static_cast<double>(moe.experts) /
                                 static_cast<double>(counts.tokens * moe.top_k);
  }
  return metrics;
}

StepResult take_step(World& world, Engine& engine, Optimizer& optimizer, const Batch& batch,
                     const BatchCounts& counts, int64_t step, double lr) {
  StepResult result{.loss_scale = optimizer.counters().loss_scale, .skipped = counts.labelled == 0};
  if (result.skipped) return result;

  const EngineOptions& options = engine.options();
  const PassSums own =
      engine.compute_gradients(batch, step, gradient_scales(counts, result.loss_scale, options));
  std::vector<double> expert_loads;
  result.metrics = sum_metrics(world, options, own, counts, &expert_loads);
  result.metrics.at("grad_norm") /= result.loss_scale;
  const double loss = result.metrics.at("loss");
  const double norm = result.metrics.at("grad_norm");

  const Region region(engine.device(), "update");
  const bool is_finite = std::isfinite(loss) && std::isfinite(norm);
  result.is_spike = is_finite && optimizer.is_spike(loss, norm);
  if (is_finite && !result.is_spike) {
    update_balancing_biases(engine.store(), engine.device().compute(), options.config, expert_loads,
                            options.bias_rate);
    UpdateStep update = optimizer.next_update(lr, norm);
    update.measures_norms =
        options.layer_metrics_every > 0 && step % options.layer_metrics_every == 0;
    engine.store().update(update);
    if (update.measures_norms) {
      result.layer_norms = sum_layer_norms(world, engine, result.loss_scale);
    }
  } else if (result.is_spike || optimizer.back_off()) {
    engine.store().discard_gradients();
    result.skipped = true;
  } else {
    throw NotFinite(
        fmt::format("step {} is not finite: its loss is {} and its gradient norm {}. Lower "
                    "optimizer.lr, skip the batch with data.skip-steps, or branch from an "
                    "earlier checkpoint with run.from",
                    step, loss, norm));
  }
  return result;
}

}  // namespace weft
