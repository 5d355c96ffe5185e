#include "plan/rehearsed_rank.h"

#include <cmath>
#include <random>

#include "architecture/inventory.h"
#include "engine/saved_state.h"
#include "memory/fillers.h"
#include "model/layers/shards.h"
#include "plan/call_forecast.h"

namespace weft {
namespace {

constexpr std::string_view update_region = "update";

/// The largest K of these logits are a sample without replacement, by the Gumbel-max trick.
Buffer made_up_logits(const EngineOptions& options, int rank, Device& device, Routing routing) {
  const int64_t experts = options.config.moe.experts;
  if (experts == 0) return {};
  const Mesh mesh(options.layout, rank);
  const int64_t first = mesh.expert_rank() * (experts / options.layout.expert);
  const int64_t rows = options.full_rows(mesh).own_rows;
  std::mt19937_64 random(options.seed);
  std::extreme_value_distribution<double> gumbel;
  std::vector<float> logits(rows * experts);
  for (int64_t index = 0; index < std::ssize(logits); ++index) {
    const auto place = static_cast<double>((index + experts - first) % experts + 1);
    const double bias = routing == Routing::skewed ? -0.5 * std::log(place) : 0;
    logits[index] = static_cast<float>(gumbel(random) + bias);
  }
  Buffer buffer = device.compute().allocate(DType::fp32, rows, experts);
  device.compute().transfer(Tensor::over(logits.data(), DType::fp32, rows, experts), buffer);
  device.compute().synchronize();
  return buffer;
}

EngineOptions with_router_logits(EngineOptions options, const Tensor& logits) {
  options.router_logits = logits;
  return options;
}

/// The tokens come from this rank's shard of the vocabulary, since no peer embeds the others.
Batch made_up_batch(const EngineOptions& options, const Mesh& mesh) {
  const ModelConfig& config = options.config;
  const ShardRange shard = vocabulary_shard(config, mesh);
  std::mt19937_64 random(options.seed);
  const auto draw = [&](int64_t count, int64_t first, int64_t choices) {
    std::vector<int32_t> ids(count);
    for (int32_t& id : ids) id = narrow<int32_t>(first + static_cast<int64_t>(random() % choices));
    return ids;
  };
  Batch batch = full_batch(options, mesh.data_rank());
  const int64_t tokens = batch.samples * batch.length;
  batch.tokens = draw(tokens, shard.count > 0 ? shard.first : 0, std::max<int64_t>(shard.count, 1));
  batch.labels = draw(tokens, 0, config.vocabulary);
  if (config.task == ModelTask::classify) {
    batch.classes = draw(batch.samples, 0, std::ssize(config.classes));
  }
  return batch;
}

/// Adds up the laps of whole steps. Each step is an update, and then the schedule's passes.
class LapSums {
 public:
  LapSums(const Job& job, const Mesh& mesh, int64_t steps)
      : purposes_(mesh),
        tasks_(tasks_of(job, mesh.stage())),
        weight_(1 / static_cast<double>(steps)),
        next_(tasks_.size()) {}

  /// The time between two passes counts towards the later one, as it does in a plan.
  void add(const Lap& lap) {
    if (lap.region == update_region) {
      expect(next_ == tasks_.size(), "a region for each pass");
      next_ = 0;
    }
    const bool is_pass = !lap.region.empty() && lap.region != update_region;
    const auto sum_in = [&](StageTimeline& timeline) -> double& {
      if (next_ == tasks_.size()) return timeline.after;
      return next_ == 0 && !is_pass ? timeline.before : timeline.passes[tasks_[next_]];
    };
    sum_in(times_.all) += weight_ * lap.seconds;
    for (StageTimeline& timeline : times_.stalled.values) sum_in(timeline) += 0;
    for (const auto& [errand, seconds] : lap.stalls) {
      // The waits for other stages are left to the simulation of the schedule.
      if (const Purpose purpose = purposes_.of(errand); purpose == Purpose::pipeline) {
        sum_in(times_.all) -= weight_ * seconds;
      } else {
        sum_in(times_.stalled[purpose]) += weight_ * seconds;
      }
    }
    if (is_pass) ++next_;
  }

  const RankTimes& times() const { return times_; }

 private:
  Purposes purposes_;
  std::vector<Task> tasks_;
  double weight_;
  size_t next_;
  RankTimes times_;
};

}  // namespace

RehearsedRank::RehearsedRank(Job job, int rank, Device& device, const RankConditions& conditions)
    : job_(std::move(job)),
      network_(job_, rank, conditions.free_links),
      router_logits_(made_up_logits(job_.options, rank, device, conditions.routing)),
      engine_(with_router_logits(job_.options, router_logits_), rank, device, network_),
      optimizer_(conditions.optimizer, job_.options.precision),
      batch_(made_up_batch(job_.options, engine_.mesh())) {
  for (int replica = 0; replica < job_.options.layout.data; ++replica) counts_.add(batch_);
  engine_.store().fill(Field::master, random_filler(device.compute(), job_.options.seed,
                                                    tensor_specs(job_.options.config)));
  // A rehearsed step begins with the update, which reads the moments and the gradients.
  restore_moments(engine_, nullptr);
  engine_.store().fill(Field::gradient, {});
  engine_.store().share_weights();
  if (!conditions.free_links) forecast_calls(job_.machine, rank, device, network_);
  device.synchronize();
}

int64_t RehearsedRank::extra_bytes(const EngineOptions& options) {
  const RowLayout rows = options.full_rows(Mesh(options.layout, 0));
  return round_up(rows.own_rows * options.config.moe.experts * size_of(DType::fp32),
                  Arena::alignment);
}

void RehearsedRank::step() {
  {
    const Region region(engine_.device(), update_region);
    if (is_finite()) {
      engine_.store().update(optimizer_.next_update(0, gradient_norm_));
    } else {
      optimizer_.back_off();
      engine_.store().discard_gradients();
    }
  }
  const double scale = optimizer_.counters().loss_scale;
  const PassSums sums =
      engine_.compute_gradients(batch_, 1, gradient_scales(counts_, scale, engine_.options()));
  gradient_norm_ = std::sqrt(sums.gradient_squares) / scale;
}

RankTimes RehearsedRank::time_steps(int64_t count) {
  LapClock clock(engine_.device());
  for (int64_t index = 0; index < count; ++index) step();
  LapSums sums(job_, engine_.mesh(), count);
  for (const Lap& lap : clock.take()) sums.add(lap);
  engine_.device().synchronize();
  RankTimes times = sums.times();
  times.all.handover = network_.handover_seconds();
  return times;
}

bool RehearsedRank::is_finite() const { return std::isfinite(gradient_norm_); }

}  // namespace weft
