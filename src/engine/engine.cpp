#include "engine/engine.h"

#include "kernels/elementwise.h"

namespace weft {

ModelContext make_context(const EngineOptions& options, int rank, Device& device, Network& network,
                          ExpertPool* expert_pool) {
  const Mesh mesh(options.layout, rank);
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
              .device_chunks = options_.device_chunks},
             device, network, mesh()),
      schedule_(training_schedule(options_.layout, mesh().stage(), narrow(options_.micro_batches))),
      ids_(context_, options_.micro_batches),
      sums_(device.compute()),
      staged_sums_(device.arena(Space::host).allocate(DType::fp64, 1, Sums::capacity + 1)) {
  const int64_t experts = options_.config.moe.experts;
  if (experts == 0 || !options_.trains) return;
  const int64_t layers = std::ssize(options_.config.layers);
  expert_loads_ = device.compute().allocate(DType::i32, layers, experts);
  staged_loads_ = device.arena(Space::host).allocate(DType::i32, layers, experts);
}

PassSums Engine::compute_gradients(const Batch& batch, int64_t step, const GradientScales& scales) {
  const std::vector<MicroBatch> batches = upload(
      batch, {.training = true, .step = step, .scales = scales, .expert_loads = expert_loads_});
  kernels::fill(context_.compute, 0, store_.squares());
  execute({context_, model_, store_, pipeline_}, schedule_, batches);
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

std::vector<MicroBatch> Engine::upload(const Batch& batch, const MicroBatch& common) {
  const RowLayout& rows = context_.rows;
  std::vector<MicroBatch> batches(batch.samples / rows.samples, common);
  for (int64_t index = 0; index < std::ssize(batches); ++index) {
    MicroBatch& micro = batches[index];
    micro.first_sample = mesh().data_rank() * batch.samples + index * rows.samples;
    micro.objective = options_.objective.get();
    micro.sums = &sums_;
    if (micro.logits) micro.logits = common.logits.row_range(index * rows.all_rows, rows.all_rows);
  }
  ids_.upload(batch, batches);
  sums_.clear(context_.compute);
  kernels::fill(context_.compute, 0, expert_loads_);
  return batches;
}

PassSums Engine::download_sums() {
  context_.compute.transfer(sums_.totals(), staged_sums_.col_range(0, Sums::capacity));
  context_.compute.transfer(store_.squares(), staged_sums_.col_range(Sums::capacity, 1));
  if (expert_loads_) context_.compute.transfer(expert_loads_, staged_loads_);
  context_.compute.synchronize();
  if (device().dry()) return {};
  const auto* totals = staged_sums_.as<double>();
  PassSums sums{.gradient_squares = totals[Sums::capacity]};
  for (const std::string& name : sums_.names()) sums.named[name] = *totals++;
  if (!expert_loads_) return sums;
  const auto* loads = staged_loads_.as<int32_t>();
  sums.expert_loads.assign(loads, loads + staged_loads_.size());
  return sums;
}

}  // namespace weft
