#include "engine/engine.h"

#include <numeric>

#include "architecture/layout_check.h"
#include "kernels/elementwise.h"
#include "kernels/embedding.h"
#include "kernels/fp8.h"
#include "kernels/sharing.h"

namespace weft {
namespace {

/// Adds the losses of this rank's own rows to `sums`, which is fp32 [segments, 1].
class SegmentLosses final : public Objective {
 public:
  explicit SegmentLosses(const Tensor& sums) : sums_(sums) {}

  void apply(const ModelContext& context, const MicroBatch& batch, const Tensor& losses,
             const Tensor& /*weights*/) const override {
    const RowLayout& rows = context.rows;
    const auto own = [&](const Tensor& all) {
      return all.col_range(rows.first_own_row, rows.own_rows);
    };
    kernels::embed_backward(context.compute, {own(batch.places.segments)}, -1,
                            own(losses).reshaped(rows.own_rows, 1), sums_);
  }

 private:
  Tensor sums_;
};

}  // namespace

void EngineOptions::set_global_batch(int64_t samples) {
  global_batch = samples;
  micro_batches = share(0).most_micro_batches();
}

PackLimits EngineOptions::pack_limits() const {
  const int64_t tokens = std::max(micro_batch, sample_sequences) * sequence_length;
  const int64_t pieces = int64_t{2} * layout.context;
  // A ring runs attention on each piece apart, so each must consist of whole tiles.
  int64_t unit = with_context_mode(config, layout).is_ring() ? pieces * tile_for(tokens / pieces)
                                                             : std::lcm(tile_for(tokens), pieces);
  if (fp8) unit = std::lcm(unit, kernels::fp8_unit * layout.tensor * layout.context);
  // Some buffers have a row for each sample, so a pack of very short samples ends early. Validation
  // fills its packs with more samples than a step has.
  constexpr int64_t short_sample = 16;
  const int64_t samples = std::min(std::max<int64_t>(samples_per_step(), 256),
                                   std::max<int64_t>(tokens / short_sample, 32));
  return {round_up(tokens, unit), std::max(samples, full_samples()), unit};
}

BatchShare EngineOptions::share(int data_rank) const {
  return {.global_batch = samples_per_step(),
          .rank = data_rank,
          .ranks = layout.data,
          .micro_batch = full_samples(),
          .round = layout.pipeline,
          .pack = pack_limits()};
}

bool EngineOptions::pairs_expert_gradients(const DeviceOptions& device) const {
  constexpr int64_t enough_rows = 1024;
  const int64_t rows = RowLayout(Mesh(layout, 0), micro_batch, sequence_length).own_rows;
  return rows * config.moe.top_k < enough_rows * config.moe.experts && device.gpu &&
         !device.deterministic && precision != DType::fp32 && trains && micro_batches > 1 &&
         has_room_for_pairs && config.frozen.empty() && layout.dispatch_ranks() == 1 &&
         memory.zero < 2 && memory.placement == Placement::device &&
         memory.recompute == Recompute::none;
}

void require_fp8_rows(const RowLayout& rows) {
  if (rows.all_rows % kernels::fp8_unit == 0) return;
  refuse(
      "train.precision = fp8 needs a rank's micro-batch to be a multiple of {} tokens, but it has "
      "{}. Change data.sequence-length or train.micro-batch, or use bf16",
      kernels::fp8_unit, rows.all_rows);
}

ModelContext make_context(const EngineOptions& options, int rank, Device& device, Network& network,
                          ExpertPool* expert_pool) {
  const Mesh mesh(with_context_mode(options.config, options.layout), rank);
  const bool has_experts = options.config.moe.experts > 0;
  using Links = Network::Links;
  constexpr Stream::Role link = Stream::Role::activations;
  return {.config = options.config,
          .mesh = mesh,
          .rows = RowLayout(mesh, options.micro_batch, options.sequence_length),
          .longest_sequence = options.sequence_length,
          .dtype = options.precision,
          .residual_dtype = options.residual_dtype(),
          .fp8 = options.fp8,
          .keeps_fp8_weights = options.keeps_fp8_weights(),
          .keeps_frozen_fp8_weights = options.keeps_frozen_fp8_weights(),
          .weights_are_resident = options.memory.zero < 3,
          .postpones_expert_gradients = options.postpones_expert_gradients(),
          .pairs_expert_gradients = options.pairs_expert_gradients(device.options()),
          .recompute = options.memory.recompute,
          .seed = options.seed,
          .compute = device.compute(),
          .link = device.stream(link),
          .tensor_ranks = network.connect(mesh.tensor_group(), Links::collectives, link),
          .context_ranks = network.connect(mesh.context_group(), Links::all_pairs, link),
          .sample_ranks = network.connect(has_experts ? mesh.sample_group() : Group{rank},
                                          Links::collectives, link),
          .dispatch_ranks = network.connect(mesh.dispatch_group(), Links::all_pairs, link),
          .expert_pool = expert_pool,
          .router_logits = options.router_logits};
}

Engine::Engine(EngineOptions options, int rank, Device& device, Network& network)
    : options_(std::move(options)),
      expert_pool_(options_.expert_pool_bytes
                       ? std::make_unique<ExpertPool>(device, *options_.expert_pool_bytes)
                       : nullptr),
      context_(make_context(options_, rank, device, network, expert_pool_.get())),
      pipeline_(connect_pipeline(network, mesh())),
      model_(context_),
      store_(model_.parameters().units(),
             {.memory = options_.memory,
              .dtype = options_.precision,
              .rules = options_.trains ? options_.rules : UpdateRules{},
              .device_chunks = options_.device_chunks,
              .seed = options_.seed,
              .audits = options_.audits},
             device, network, mesh()),
      ids_(context_, options_),
      sums_(device.compute()),
      staged_sums_(device.arena(Space::host).allocate(DType::fp64, 1, Sums::capacity + 1)) {
  if (options_.preference_beta) {
    pairs_.emplace(device.compute(), *options_.preference_beta,
                   options_.pack_limits().samples * options_.micro_batches);
  }
  const int64_t experts = options_.config.moe.experts;
  kernels::sharing_of(device).expect_collectives(options_.layout.ranks() > 1);
  if (experts == 0 || !options_.trains) return;
  const int64_t layers = std::ssize(options_.config.layers);
  expert_loads_ = device.compute().allocate(DType::i32, layers, experts);
  staged_loads_ = device.arena(Space::host).allocate(DType::i32, layers, experts);
}

PassSums Engine::compute_gradients(const Batch& batch, int64_t step, const GradientScales& scales) {
  const std::vector<MicroBatch> batches = upload(
      batch, {.training = true, .step = step, .scales = scales, .expert_loads = expert_loads_});
  kernels::fill(context_.compute, 0, store_.squares());
  execute({context_, model_, store_, pipeline_, observer_},
          training_schedule(options_.layout, mesh().stage(), narrow(std::ssize(batches))), batches);
  store_.finish_gradients();
  return download_sums();
}

PassSums Engine::score(const Batch& batch, const Tensor& logits) {
  const std::vector<MicroBatch> batches = upload(batch, {.training = false, .logits = logits});
  execute({context_, model_, store_, pipeline_},
          evaluation_schedule(options_.layout, mesh().stage(), narrow(std::ssize(batches))),
          batches);
  return download_sums();
}

std::vector<double> Engine::sequence_losses(const Batch& batch) {
  Stream& compute = context_.compute;
  std::vector<MicroBatch> batches = upload(batch, {.training = false});
  const int64_t segments = options_.pack_limits().samples * options_.sample_sequences;
  const Buffer sums = compute.allocate(DType::fp32, options_.micro_batches * segments, 1);
  kernels::fill(compute, 0, sums);
  std::vector<SegmentLosses> objectives;
  objectives.reserve(batches.size());
  for (MicroBatch& micro : batches) {
    const Tensor own = sums.row_range(std::ssize(objectives) * segments, segments);
    micro.objective = &objectives.emplace_back(own);
  }
  execute({context_, model_, store_, pipeline_},
          evaluation_schedule(options_.layout, mesh().stage(), narrow(std::ssize(batches))),
          batches);

  std::vector<float> values(sums.size());
  compute.transfer(sums.flat(), Tensor::over(values.data(), DType::fp32, 1, sums.size()));
  compute.synchronize();
  std::vector<double> losses;
  for (int64_t index = 0; index < std::ssize(batches); ++index) {
    const MicroBatch& micro = batches[index];
    const int64_t used =
        micro.samples.empty() ? 0 : std::ssize(micro.places.host_segment_starts) - 1;
    expect(used <= segments, "a sum for each sequence");
    std::copy_n(values.begin() + index * segments, used, std::back_inserter(losses));
  }
  return losses;
}

std::vector<MicroBatch> Engine::upload(const Batch& batch, const MicroBatch& common) {
  const Deal& deal = batch.deal;
  expect(deal.micro_batches() > 0 && deal.micro_batches() <= options_.micro_batches &&
             std::ssize(deal.samples) == batch.samples,
         "a batch that was dealt to the engine's micro-batches");
  context_.rows = deal.pack_length > 0
                      ? RowLayout(mesh(), 1, deal.pack_length)
                      : RowLayout(mesh(), options_.micro_batch, options_.sequence_length);
  const RowLayout& rows = context_.rows;
  if (options_.fp8) require_fp8_rows(rows);
  std::vector<MicroBatch> batches(deal.micro_batches(), common);
  for (int64_t index = 0; index < std::ssize(batches); ++index) {
    MicroBatch& micro = batches[index];
    micro.objective = options_.objective.get();
    micro.sums = &sums_;
    if (micro.logits) micro.logits = common.logits.row_range(index * rows.all_rows, rows.all_rows);
  }
  ids_.upload(batch, batches);
  if (pairs_) pairs_->upload(batch, batches);
  sums_.clear(context_.compute);
  kernels::fill(context_.compute, 0, expert_loads_);
  return batches;
}

PassSums Engine::download_sums() {
  context_.compute.transfer(sums_.totals(), staged_sums_.col_range(0, Sums::capacity));
  context_.compute.transfer(store_.squares(), staged_sums_.col_range(Sums::capacity, 1));
  if (pairs_) pairs_->start_download();
  if (expert_loads_) context_.compute.transfer(expert_loads_, staged_loads_);
  context_.compute.synchronize();
  if (device().dry()) return {};
  const auto* totals = staged_sums_.as<double>();
  PassSums sums{.gradient_squares = totals[Sums::capacity]};
  for (const std::string& name : sums_.names()) sums.named[name] = *totals++;
  if (pairs_) sums.margins = pairs_->downloaded();
  if (!expert_loads_) return sums;
  const auto* loads = staged_loads_.as<int32_t>();
  sums.expert_loads.assign(loads, loads + staged_loads_.size());
  return sums;
}

}  // namespace weft
