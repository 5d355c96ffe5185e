#include "train/setup.h"

#include <algorithm>
#include <cstdio>
#include <thread>

#include "architecture/inventory.h"
#include "architecture/layout_check.h"
#include "architecture/tuning.h"
#include "data/prepare.h"
#include "data/source_paths.h"
#include "deck/deck.h"
#include "hub/config_text.h"
#include "hub/generation_config.h"
#include "io/log.h"
#include "kernels/fp8.h"
#include "kernels/gpu_sheets.h"
#include "kernels/warnings.h"
#include "memory/chunk_plan.h"
#include "memory/fillers.h"
#include "parallel/affinity.h"
#include "train/model_tuning.h"

namespace weft {
namespace {

constexpr int64_t longest_default_sequence = 4096;

void complete_moe_options(MoeOptions& options, const MoeConfig& moe) {
  if (moe.experts > 0) {
    options = {options.balance_loss.value_or(moe.balance_loss), options.z_loss.value_or(0),
               options.bias_rate};
  } else if (options.balance_loss || options.z_loss) {
    refuse("{} is set, but the model has no experts. Leave it out, or make some with weft upcycle",
           options.balance_loss ? "moe.balance-loss" : "moe.z-loss");
  }
}

void complete_bias_rate(std::optional<double>& rate, const OpenModel& model) {
  if (!model.config.names.balancing_bias.empty()) {
    const bool has_adapters = model.config.adapters.rank > 0;
    rate = rate.value_or(model.weights || has_adapters ? 0 : 0.001);
    if (has_adapters && *rate > 0) {
      refuse("moe.bias-rate would change a bias that an adapter cannot hold. Set it to 0");
    }
  } else if (rate) {
    refuse("moe.bias-rate is set, but a {} model has no balancing bias. Leave it out",
           model.config.family);
  }
}

}  // namespace

void say(const World& world, std::string_view line) {
  if (world.rank() == 0) log_line(stdout, line);
}

const std::filesystem::path& starting_model(const Settings& settings) {
  return settings.model.path.empty() ? settings.run.from : settings.model.path;
}

OpenModel::OpenModel(ModelFiles model_files, const ModelOptions& options,
                     const std::string& weights_config)
    : files(std::move(model_files)),
      config_text(
          with_task(with_overrides(files.config, options.set),
                    options.task == ModelTask::preference ? ModelTask::causal : options.task)),
      config(parse_model_config(config_text)) {
  config.scaled_init |= options.init == ModelInit::scaled;
  // The reference is scored without dropout, so any in the model would count as a reward.
  if (options.task == ModelTask::preference) {
    config.embedding_dropout = config.attention_dropout = config.residual_dropout = 0;
  }
  if (files.weights) {
    // Without lora.rank a stored adapter is merged, and with it the adapter goes on training.
    weights.emplace(files.adapter && options.lora_rank > 0 ? *files.adapter->base : *files.weights,
                    config, files.origin.string(),
                    config_edits(weights_config.empty() ? files.config : weights_config,
                                 options.set, config_text));
  }
  tune_model(config, options, files);
}

Settings complete_settings(Settings settings, const OpenModel& model, int ranks) {
  const ModelConfig& config = model.config;
  DataOptions& data = settings.data;
  if (data.sequence_length == 0) {
    data.sequence_length = std::min(config.max_positions, longest_default_sequence);
  }
  if (config.learned_positions && data.sequence_length > config.max_positions) {
    refuse(
        "data.sequence-length is {}, but the model has embeddings for only {} positions. Lower it, "
        "or raise {} with model.set for a model that starts at random",
        data.sequence_length, config.max_positions,
        config.bidirectional ? "max_position_embeddings" : "n_positions");
  }
  check_mask_rate(data, config.task);
  const bool scores_tokens = config.task != ModelTask::classify &&
                             settings.model.task.value_or(config.task) == config.task;
  if (settings.train.z_loss != 0 && !scores_tokens) {
    refuse("train.z-loss is set, but only model.task=causal and masked have one. Leave it out");
  }
  data.task = config.task;
  data.pairs = settings.model.task == ModelTask::preference;
  if (!data.pairs) settings.model.task = config.task;
  if (!data.pairs && settings.model.preference_beta != ModelOptions{}.preference_beta) {
    refuse("preference.beta is set, but model.task is not preference. Set that, or leave it out");
  }
  data.class_names = config.classes;
  if (!config.bidirectional) data.pad_token = pad_token_of(model.config_text);
  data.seed = settings.train.seed;
  data.takes_every_row = settings.train.epochs.has_value();
  data.vocabulary = config.vocabulary;
  data.model_tokenizer = model.files.side_files;
  data.model_end_token = end_token_of_config(model.files.side_files, model.config_text);
  if (data.document_mask && !data.model_tokenizer.contains("tokenizer.json")) {
    data.model_end_token = eos_token_of(model.config_text);  // No tokenizer can confirm it.
  }
  complete_moe_options(settings.moe, config.moe);
  complete_bias_rate(settings.moe.bias_rate, model);
  settings.layout = complete_layout(config, settings.layout, ranks);
  check_shard_ranks(settings.memory, settings.layout);
  return settings;
}

EngineOptions engine_options(const Settings& settings, const ModelConfig& config, bool trains) {
  const TrainOptions& train = settings.train;
  const bool fp8 = train.precision == DType::fp8;
  // Other data turns out to need packs only when it has been prepared.
  const bool packs =
      settings.data.document_mask || config.task == ModelTask::classify || settings.data.pairs;
  EngineOptions options{.config = config,
                        .layout = settings.layout,
                        .precision = fp8 ? DType::bf16 : train.precision,
                        .fp8 = fp8,
                        .fp32_residual = train.fp32_residual,
                        .sequence_length = settings.data.sequence_length,
                        .micro_batch = train.micro_batch,
                        .packs = packs,
                        .packs_validation = packs,
                        .document_mask = settings.data.document_mask,
                        .seed = static_cast<uint64_t>(train.seed),
                        .memory = settings.memory,
                        .rules = update_rules(settings.optimizer),
                        .trains = trains,
                        .audits = settings.run.audit_every > 0,
                        .layer_metrics_every = settings.run.layer_metrics_every,
                        .balance_loss = settings.moe.balance_loss.value_or(0),
                        .z_loss = settings.moe.z_loss.value_or(0),
                        .logit_z_loss = train.z_loss,
                        .bias_rate = settings.moe.bias_rate.value_or(0)};
  if (settings.data.pairs) {
    options.sample_sequences = 2;
    options.preference_beta = static_cast<float>(settings.model.preference_beta);
  }
  const int64_t most_sequences =
      divide_up(train.global_batch, settings.layout.data) * options.sample_sequences;
  options.micro_batch = std::min(options.micro_batch, most_sequences);
  options.set_global_batch(train.global_batch);
  return options;
}

Duties duties_of(const Settings& settings) {
  Duties duties{.validates = settings.train.eval_every > 0 || settings.data.pairs,
                .trims_packs = true};
  if (!settings.checkpoint.off()) duties.checkpoints = settings.checkpoint;
  return duties;
}

BatchShare batch_share(const EngineOptions& options, int rank) {
  return options.share(Mesh(options.layout, rank).data_rank());
}

bool adopt_packing(EngineOptions& options, bool training, bool validation) {
  const bool changes = (training && !options.packs) || (validation && !options.packs_validation);
  options.packs |= training;
  options.packs_validation |= validation;
  return changes;
}

void foresee_fp8_packs(World& world, const DataOptions& data, EngineOptions& options) {
  if (!options.fp8) return;
  const Packing packing = agreed(
      world, [&] { return world.rank() == 0 ? foresee_packing(data, options.trains) : Packing{}; });
  const bool training = world.any(packing.training);
  adopt_packing(options, training, world.any(packing.validation));
}

std::unique_ptr<Device> open_device(World& world, const Settings& settings) {
  std::unique_ptr<Device> opened = agreed(world, [&] {
    auto device =
        std::make_unique<Device>(DeviceOptions{.node_rank = world.node_rank(),
                                               .node_ranks = world.node_size(),
                                               .deterministic = settings.train.deterministic,
                                               .profile = settings.run.profile});
    if (settings.train.precision == DType::fp8 && !kernels::can_multiply_fp8(*device)) {
      refuse_fp8_on(device->name(), "Use bf16");
    }
    // Pipeline stages run different kernels, so the first rank of each reports its slow paths.
    const bool reports = world.rank() % settings.layout.stage_ranks() == 0;
    send_warnings_to(*device, [reports](const std::string& line) {
      if (reports) log_line(stdout, line);
    });
    return device;
  });
  if (const auto warning = bind_near_gpu(world, *opened)) say(world, "warning: " + *warning);
  return opened;
}

DataOptions prepare_sources(World& world, DataOptions data, bool for_training,
                            const std::function<bool()>& should_stop, FileHasher* hasher) {
  data.found = parse_found_sources(world.broadcast(agreed(
      world, [&] { return world.rank() == 0 ? describe_found_sources(data, for_training) : ""; })));
  if (data.chat_date.empty()) data.chat_date = world.broadcast(today());
  FileHasher own(world);
  data.file_hashes = (hasher != nullptr ? *hasher : own).hash([&] {
    std::vector<SourcePaths> sources = training_sources(data);
    std::ranges::move(validation_sources(data), std::back_inserter(sources));
    return content_files(sources, /*text=*/true);
  });
  // Ranks that are not bound to cores each see the whole node.
  const int node_share = narrow(std::thread::hardware_concurrency()) / world.node_size();
  prepare_data(data,
               {.train = for_training,
                .log = [&](const std::string& line) { say(world, line); },
                .should_stop = should_stop,
                .threads = std::clamp(node_share, 1, available_threads()),
                .rank = world.rank(),
                .ranks = world.size(),
                .agree = [&](const auto& work) { world.agree(work); },
                .broadcast = [&](std::string text) { return world.broadcast(std::move(text)); }});
  return data;
}

void load_weights(Engine& engine, OpenModel& model) {
  Stream& stream = engine.device().compute();
  const SegmentFiller draw =
      random_filler(stream, engine.options().seed, tensor_specs(model.config));
  const SegmentFiller read = model.weights ? source_filler(stream, *model.weights) : draw;
  const std::optional<StoredAdapter>& adapter = model.files.adapter;
  const SegmentFiller read_factor = adapter ? source_filler(stream, *adapter->all) : draw;
  engine.store().fill(Field::master, [&](const ParameterSpec& spec, const Segment& segment) {
    const std::string& name = segment.tensor.name;
    const bool is_factor = model.config.adapters.modules.contains(parent_of(parent_of(name)));
    (is_factor                                   ? read_factor
     : model.weights && model.weights->has(name) ? read
                                                 : draw)(spec, segment);
  });
}

}  // namespace weft
