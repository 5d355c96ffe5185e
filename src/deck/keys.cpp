#include "deck/keys.h"

#include <array>
#include <sstream>

#include "base/edit_distance.h"
#include "deck/key_types.h"
#include "deck/values.h"
#include "optim/rules.h"

namespace weft {
namespace {

namespace fs = std::filesystem;
using namespace key_types;
using Texts = std::vector<std::string>;

/// What other trainers call some keys. These are only suggestions, never accepted.
constexpr auto other_names =
    std::to_array<std::array<std::string_view, 2>>({{"learning-rate", "optimizer.lr"},
                                                    {"batch-size", "train.global-batch"},
                                                    {"max-steps", "train.steps"},
                                                    {"seq-len", "data.sequence-length"},
                                                    {"dtype", "train.precision"},
                                                    {"warmup", "optimizer.warmup-steps"}});

/// Whether a resume must refuse a change of the key.
enum Effect : bool { free_to_change = false, shapes_result = true };

Texts unless_empty(std::string text) { return text.empty() ? Texts{} : Texts{std::move(text)}; }

/// Adds keys that are stored in one member of Settings.
template <class Options>
struct Section {
  std::vector<Key>& keys;
  Options Settings::*options;

  template <class T>
  Key& add(const char* name, T Options::*field, const Type<T>& type, Effect effect,
           const char* meaning, const char* when_unset = "") const {
    Key key{name, type.value_name, meaning, when_unset, type.choices, effect};
    key.read = [=, options = options](Settings& settings, auto text, const fs::path& base) {
      settings.*options.*field = type.parse(text, base);
    };
    key.write = [=, options = options](const Settings& settings) {
      return unless_empty(type.spell(settings.*options.*field));
    };
    return keys.emplace_back(std::move(key));
  }

  void add_repeatable(const char* name, Texts Options::*field, const Type<std::string>& type,
                      Effect effect, const char* meaning) const {
    Key key{name, type.value_name, meaning, "", {}, effect, /*repeatable=*/true};
    key.read = [=, options = options](Settings& settings, auto text, const fs::path& base) {
      (settings.*options.*field).push_back(type.parse(text, base));
    };
    key.write = [=, options = options](const Settings& settings) {
      return settings.*options.*field;
    };
    keys.push_back(std::move(key));
  }
};

/// Lets a key take the value "auto", which keeps it among the open keys.
void let_planner_choose(Key& key) {
  key.choices = {"auto"};
  key.read = [name = key.name, read = key.read](Settings& settings, auto text,
                                                const fs::path& base) {
    if (folded(text) == "auto") return;
    read(settings, text, base);
    settings.automatic.open_keys.erase(name);
  };
  key.write = [name = key.name, write = key.write](const Settings& settings) {
    return settings.automatic.open_keys.contains(name) ? Texts{"auto"} : write(settings);
  };
}

void add_model_keys(std::vector<Key>& keys) {
  using O = ModelOptions;
  const Section<O> model{keys, &Settings::model};
  model.add("model.path", &O::path, path(), shapes_result,
            "A Hugging Face folder, a checkpoint or a run folder, for its weights; or a "
            "config.json, to start at random.");
  model.add("model.variant", &O::variant, text(), shapes_result,
            "Which weights to read, where a folder holds several.");
  model.add("model.task", &O::task,
            optional(one_of<ModelTask>({"causal", "masked", "classify", "preference"},
                                       {ModelTask::causal, ModelTask::masked, ModelTask::classify,
                                        ModelTask::preference})),
            shapes_result,
            "What the model learns to predict: next tokens, hidden tokens, a class for each "
            "sample, or the better of two completions (DPO).",
            "from config.json");
  model.add_repeatable("model.set", &O::set, config_override(), shapes_result,
                       "Overrides a field of config.json. An entry on the command line replaces "
                       "the deck's entry with the same KEY.");
  model.add("model.init", &O::init,
            one_of<ModelInit>({"family", "scaled"}, {ModelInit::family, ModelInit::scaled}),
            shapes_result,
            "How random weights start: as in transformers, or with the projections into the "
            "residual stream divided by the root of twice the layers, as GPT-2's always are.");
  model.add_repeatable("model.freeze", &O::freeze, text(), shapes_result,
                       "A glob for the tensors that do not train, such as model.layers.[0-7].*.");

  model.add("lora.rank", &O::lora_rank, count(0, 1 << 16), shapes_result,
            "The rank of LoRA's adapters; 0 is off. With adapters, everything else is frozen.");
  model.add("lora.alpha", &O::lora_alpha, optional(positive()), shapes_result,
            "An adapter's output is multiplied by alpha / rank.", "twice the rank");
  model.add("lora.dropout", &O::lora_dropout, below_one(), shapes_result,
            "The rate of dropout on the adapters' inputs.");
  model.add_repeatable("lora.targets", &O::lora_targets, text(), shapes_result,
                       "A module that gets an adapter, such as q_proj. The default is every matrix "
                       "of the blocks but routers.");
  model.add_repeatable("lora.also-train", &O::lora_also_train, text(), shapes_result,
                       "A glob for the tensors that train in full beside the adapters.");

  model.add("preference.beta", &O::preference_beta, positive(), shapes_result,
            "DPO's beta. A higher value keeps the model closer to the one that it started from.");
}

void add_data_keys(std::vector<Key>& keys) {
  using O = DataOptions;
  const Section<O> data{keys, &Settings::data};
  data.add_repeatable("data.train", &O::train, data_source(), shapes_result,
                      "A Megatron prefix, a file of tokens, text or rows, a folder or a glob. A "
                      "leading number is the source's blending weight, for all sources or none.");
  data.add_repeatable("data.valid", &O::valid, data_source(), free_to_change,
                      "A source for validation and weft eval, in the same forms as data.train.");
  data.add("data.valid-fraction", &O::valid_fraction, below_one(), shapes_result,
           "The fraction of each training source that is validated on, and never trained on.");
  data.add_repeatable("data.field", &O::fields, field_entry(), shapes_result,
                      "Gives a field of the rows a role, as in text=content or prompt=question.");
  data.add("data.chat-template", &O::chat_template, path(), shapes_result,
           "A Jinja file that renders conversations.", "the tokenizer's");
  data.add("data.score", &O::score,
           one_of<ScoredTurns>({"assistant", "last", "all"},
                               {ScoredTurns::assistant, ScoredTurns::last, ScoredTurns::all}),
           shapes_result,
           "What the loss covers in a conversation: the assistant's turns, its last, or all text.");
  data.add("data.token-type", &O::bare_token_bytes,
           optional(one_of<int>({"uint16", "uint32"}, {2, 4})), shapes_result,
           "The type of the ids in a .bin that has neither a header nor an index.");
  data.add("data.tokenizer", &O::tokenizer, tokenizer_source(), shapes_result,
           "A folder with tokenizer.json, that file, or bytes.", "the model's");
  data.add("data.eos", &O::eos, text(), shapes_result, "The end token.", "the tokenizer's");
  data.add("data.sequence-length", &O::sequence_length, count(1, 1 << 30), shapes_result,
           "Tokens in a sample.", "the lesser of the model's and 4096");
  data.add("data.shuffle", &O::shuffle, on_or_off(), shapes_result,
           "With false, samples follow the order of the files.");
  data.add("data.document-mask", &O::document_mask, on_or_off(), shapes_result,
           "In a stream, attention and positions start again after each end token.");
  data.add("data.continue-from", &O::continue_from, path(), shapes_result,
           "A checkpoint whose data position a new run takes over.");
  data.add("data.skip-steps", &O::skip_steps, step_range(), shapes_result,
           "Skips these steps' batches, to get past a loss spike.");
  data.add("data.mask-rate", &O::mask_rate,
           number([](double rate) { return rate > 0 && rate <= 1; }, "above 0, and at most 1"),
           shapes_result, "The fraction of tokens that model.task=masked picks to predict.");
  // The default is left out of deck.ini, so that the cache follows an override of run.dir.
  data.add("data.cache", &O::cache_folder, path(), free_to_change,
           "Where tokenised text is kept. All ranks must be able to write to it.",
           "cache, in run.dir")
      .write = [](const Settings& settings) {
    const fs::path& cache = settings.data.cache_folder;
    return unless_empty(cache == default_cache_folder(settings.run) ? "" : cache.string());
  };
}

void add_train_keys(std::vector<Key>& keys) {
  using O = TrainOptions;
  const Section<O> train{keys, &Settings::train};
  // Steps that were derived from epochs or tokens are left out of deck.ini, since a deck may not
  // set both.
  Key& steps = train.add("train.steps", &O::steps, optional(count(1)), shapes_result,
                         "Optimizer steps. Give this, train.epochs or train.tokens.");
  steps.write = [given = steps.write](const Settings& settings) {
    return settings.train.epochs || settings.train.tokens ? Texts{} : given(settings);
  };
  train.add("train.epochs", &O::epochs, optional(positive()), shapes_result,
            "The number of epochs over the data.");
  train.add("train.tokens", &O::tokens, optional(count(1, int64_t{1} << 53)), shapes_result,
            "A budget of tokens. The run ends with the step that reaches it.");
  train.add("train.global-batch", &O::global_batch, count(1, 1 << 30), shapes_result,
            "Samples per step, whatever the layout.");
  Section<DataOptions>{keys, &Settings::data}.add(
      "train.batch-ramp", &DataOptions::batch_ramp, batch_ramp(), shapes_result,
      "The global batch grows evenly from START samples over that many STEPS.");
  let_planner_choose(train.add(
      micro_batch_key, &O::micro_batch, count(1, 1 << 30), free_to_change,
      "Samples per forward pass on one data-parallel rank. auto takes the fastest that fits."));
  train.add(
      "train.precision", &O::precision,
      one_of<DType>({"fp32", "bf16", "fp16", "fp8"},
                    {DType::fp32, DType::bf16, DType::fp16, DType::fp8}),
      shapes_result,
      "The type of activations and of the weights used in computation. The default is bf16 on a "
      "GPU and fp32 on a CPU. Master weights and accumulated gradients are fp32.");
  train.add("train.residual", &O::fp32_residual, one_of<bool>({"same", "fp32"}, {false, true}),
            shapes_result,
            "The type of the residual stream: that of the other activations, or fp32.");
  train.add("train.z-loss", &O::z_loss, non_negative(), shapes_result,
            "The weight of the loss that keeps the logits small: the mean square of their "
            "logsumexp. 0 is off.");
  train.add("train.seed", &O::seed, count(0, INT64_MAX), shapes_result,
            "The seed for initial weights, sample order and dropout.");
  train.add("train.eval-every", &O::eval_every, count(0), free_to_change,
            "Steps between validations; 0 is never.");
  train.add("train.eval-samples", &O::eval_samples, optional(count(1), "all"), free_to_change,
            "How many samples a validation during training scores, spread over all of "
            "data.valid.");
  train.add("train.deterministic", &O::deterministic, on_or_off(), free_to_change,
            "Makes reruns with the same layout bit-identical. The default is false on a GPU and "
            "true on a CPU.");
}

void add_optimizer_keys(std::vector<Key>& keys) {
  using O = OptimizerOptions;
  const Section<O> optimizer{keys, &Settings::optimizer};
  const auto add = [&](const char* name, auto field, const auto& type, const char* meaning) {
    optimizer.add(name, field, type, shapes_result, meaning);
  };
  std::vector<std::string> names;
  for (const OptimizerKind& kind : optimizer_kinds()) names.push_back(kind.name);
  add("optimizer.name", &O::name, one_of(names, names),
      "The optimizer, which computes what torch.optim does.");
  optimizer.add("optimizer.lr", &O::lr, optional(non_negative()), shapes_result,
                "The peak learning rate. A run in progress keeps its own if this is not set.",
                "3e-4 from random weights; from trained ones 2e-5, with LoRA 2e-4, for DPO 1e-6, "
                "with both 1e-5, or min-lr if that is higher");
  add("optimizer.min-lr", &O::min_lr, non_negative(), "The rate that the decay falls towards.");
  add("optimizer.warmup-steps", &O::warmup_steps, step_span(0),
      "The length of the linear warm-up, in steps or as a share of the run, such as 3%. Its step s "
      "uses lr * s / count.");
  add("optimizer.schedule", &O::schedule,
      one_of<LrSchedule>(
          {"constant", "linear", "cosine", "wsd"},
          {LrSchedule::constant, LrSchedule::linear, LrSchedule::cosine, LrSchedule::wsd}),
      "The learning rate after warm-up. wsd stays constant, and then decays linearly over the last "
      "optimizer.decay-steps.");
  add("optimizer.decay-steps", &O::decay_steps, step_span(1),
      "The length of wsd's decay, in steps or as a share of the run. The last step before it is "
      "saved and kept.");
  add("optimizer.beta1", &O::beta1, below_one(), "AdamW's decay of the first moment.");
  add("optimizer.beta2", &O::beta2, below_one(), "AdamW's decay of the second moment.");
  add("optimizer.eps", &O::eps, positive(), "Added to AdamW's divisor.");
  add("optimizer.momentum", &O::momentum, below_one(),
      "The momentum of SGD and Muon. With Muon, the default is 0.95.");
  add("optimizer.weight-decay", &O::weight_decay, non_negative(),
      "The weight decay, which is decoupled for AdamW and Muon, and coupled for SGD. Biases and "
      "norm weights "
      "do not decay.");
  add("optimizer.clip-norm", &O::clip_norm, non_negative(),
      "The largest global L2 norm of the gradient; 0 is off.");
  add("optimizer.loss-scale", &O::loss_scale,
      number([](double scale) { return scale >= 1; }, "at least 1"),
      "The first value of fp16's dynamic scale.");
  add("optimizer.moments", &O::moments, one_of<DType>({"fp32", "bf16"}, {DType::fp32, DType::bf16}),
      "The type in which moments and momentum are kept. bf16 is rounded stochastically.");
  add("optimizer.spike-sigma", &O::spike_sigma,
      number([](double sigma) { return sigma == 0 || sigma >= 1; }, "0, or at least 1"),
      "Skips a step whose loss or gradient norm lies this many deviations above the mean of the "
      "last 128; 0 is off.");
}

void add_layout_keys(std::vector<Key>& keys) {
  const Section<Layout> parallel{keys, &Settings::layout};
  const Type<int> ways = small_count(1, 1024);
  parallel.add("parallel.tensor", &Layout::tensor, ways, free_to_change,
               "The tensor-parallel size. Data parallelism takes the ranks that remain.");
  parallel.add("parallel.tensor-parts", &Layout::tensor_parts, optional(small_count(1, 16), "auto"),
               free_to_change,
               "The parts in which a tensor-parallel collective overlaps its GEMM.");
  parallel.add("parallel.pipeline", &Layout::pipeline, ways, free_to_change,
               "The number of pipeline stages.");
  parallel.add("parallel.context", &Layout::context, ways, free_to_change,
               "The number of ranks that each sequence is split across.");
  parallel.add(
      "parallel.context-mode", &Layout::context_mode,
      one_of<ContextMode>({"auto", "ulysses", "ring"},
                          {ContextMode::automatic, ContextMode::ulysses, ContextMode::ring}),
      free_to_change, "How attention spans the context ranks. Ring takes any number of heads.");
  parallel.add("parallel.head-groups", &Layout::head_groups, optional(small_count(1, 16), "auto"),
               free_to_change, "The most groups in which Ulysses communicates a rank's heads.");
  parallel.add("parallel.virtual-stages", &Layout::virtual_stages, ways, free_to_change,
               "Virtual stages per pipeline rank. Above 1, the schedule is interleaved.");
  parallel.add("parallel.expert", &Layout::expert, ways, free_to_change,
               "The number of ranks that each layer's experts are divided among.");
  parallel.add("parallel.expert-tensor", &Layout::expert_tensor, ways, free_to_change,
               "The number of ranks that each expert's matrices are sharded across.");
  const Section<AutomaticOptions> automatic{keys, &Settings::automatic};
  automatic.add("parallel.auto", &AutomaticOptions::layout, on_or_off(), free_to_change,
                "Each start chooses the layout, ZeRO and recomputation keys that the deck leaves "
                "unset, for the ranks that it got.");
  automatic.add("parallel.machine", &AutomaticOptions::machine, path(), free_to_change,
                "A file from weft calibrate, by which speed is estimated.",
                "this GPU's data sheet");

  using O = MemoryOptions;
  const Section<O> memory{keys, &Settings::memory};
  memory.add("parallel.reduce-dtype", &O::reduce_dtype,
             one_of<DType>({"fp32", "bf16"}, {DType::fp32, DType::bf16}), free_to_change,
             "The type in which gradients are communicated.");
  memory.add("memory.zero", &O::zero, small_count(0, 3), free_to_change,
             "What is sharded: 0 nothing, 1 optimizer state, 2 gradients too, 3 weights too.");
  memory.add("memory.shard-ranks", &O::shard_ranks, small_count(1, 1 << 20), free_to_change,
             "Hybrid sharding: ZeRO shards over this many neighbouring replicas, and the groups "
             "sum their gradients once a step.",
             "all replicas");
  memory.add("memory.chunk-size", &O::chunk_bytes, chunk_size(), free_to_change,
             "The size of the flat buffers in which parameters are communicated. auto searches for "
             "a size, and off gives each parameter its own.");
  memory.add("memory.placement", &O::placement,
             one_of<Placement>({"device", "host", "auto"},
                               {Placement::device, Placement::host, Placement::automatic}),
             free_to_change,
             "Whether ZeRO shards stay on the device or are offloaded to the host.");
  memory.add("memory.recompute", &O::recompute,
             one_of<Recompute>({"none", "selective", "full"},
                               {Recompute::none, Recompute::selective, Recompute::full}),
             free_to_change, "Which activations backward computes again, to save memory.");
  memory.add("memory.limit", &O::limit_bytes, optional(byte_size(1)), free_to_change,
             "Device bytes per rank that weft may use.", "the least free on any rank");
}

void add_moe_keys(std::vector<Key>& keys) {
  const Section<MoeOptions> moe{keys, &Settings::moe};
  moe.add("moe.balance-loss", &MoeOptions::balance_loss, optional(non_negative()), shapes_result,
          "The weight of the loss that spreads each sample over the experts; 0 is off.",
          "the config's, or else 0.001");
  moe.add("moe.z-loss", &MoeOptions::z_loss, optional(non_negative()), shapes_result,
          "The weight of the loss that keeps the router's logits small.", "0, which is off");
  moe.add("moe.bias-rate", &MoeOptions::bias_rate, optional(non_negative()), shapes_result,
          "The step of the bias that balances the experts of DeepSeek-V3 and GLM-4.5.",
          "0.001 from random weights, or else 0");
}

Key checkpoint_interval() {
  Key key{"checkpoint.every",
          "COUNT|TIME",
          "Steps or a duration. The last step is always saved; off saves nothing.",
          "",
          {"off"}};
  key.read = [](Settings& settings, std::string_view text, const fs::path& base) {
    const bool off = folded(text) == "off";
    const bool steps = text.find_first_not_of("0123456789+-_.,eE") == std::string_view::npos;
    settings.checkpoint.every_steps = steps ? count(1).parse(text, base) : 0;
    settings.checkpoint.every_seconds = steps || off ? 0 : duration().parse(text, base);
  };
  key.write = [](const Settings& settings) -> Texts {
    const CheckpointOptions& options = settings.checkpoint;
    if (options.every_steps > 0) return {std::to_string(options.every_steps)};
    return {options.off() ? "off" : spell_seconds(options.every_seconds)};
  };
  return key;
}

void add_checkpoint_keys(std::vector<Key>& keys) {
  using O = CheckpointOptions;
  const Section<O> checkpoint{keys, &Settings::checkpoint};
  keys.push_back(checkpoint_interval());
  checkpoint.add("checkpoint.keep", &O::keep, count(1), free_to_change,
                 "How many of the newest checkpoints stay.");
  checkpoint.add("checkpoint.keep-every", &O::keep_every, count(0), free_to_change,
                 "Multiples of this step are saved and never pruned; 0 is none.");
  checkpoint.add("checkpoint.shard-size", &O::shard_bytes, byte_size(O::least_shard_bytes),
                 free_to_change, "The size of a checkpoint's files.");
  checkpoint.add("checkpoint.async", &O::async, on_or_off(), free_to_change,
                 "Saves in the background while training goes on.");
}

Key allowed_changes() {
  Key key{"run.allow-change", "KEY",
          "A key that affects the result, and that this resume may change all the same."};
  key.repeatable = true;
  key.read = [](Settings& settings, std::string_view text, const fs::path&) {
    std::string list = folded(text);
    std::ranges::replace(list, ',', ' ');
    std::istringstream names(list);
    for (std::string name; names >> name;) settings.run.allow_change.push_back(find_key(name).name);
  };
  key.write = [](const Settings& settings) { return settings.run.allow_change; };
  return key;
}

void add_run_keys(std::vector<Key>& keys) {
  using O = RunOptions;
  const Section<O> run{keys, &Settings::run};
  run.add("run.dir", &O::dir, path(), free_to_change, "Where the run writes, and resumes from.",
          "runs/DECK_NAME, under the working directory");
  run.add("run.from", &O::from, path(), free_to_change,
          "A checkpoint that an empty run.dir resumes from, moments and all. Later starts may not "
          "name another.");
  keys.push_back(allowed_changes());
  run.add("run.stop-at", &O::stop_at, optional(count(1)), free_to_change,
          "Saves and exits with 0 after this step. The schedule still follows train.steps.");
  run.add("run.time-limit", &O::time_limit_s, optional(duration()), free_to_change,
          "Saves and exits with 75 before this much time has passed.", "Slurm's");
  run.add("run.timeout", &O::timeout_s, duration(), free_to_change,
          "The longest wait for another rank.");
  run.add("run.audit-every", &O::audit_every, count(0), free_to_change,
          "Steps between checks for silent corruption, which also precede each save; 0 is off.");
  run.add(
      "run.layer-metrics-every", &O::layer_metrics_every, count(0), free_to_change,
      "Steps between records of each layer's norms of gradient, weights and update; 0 is never.");
  run.add("run.profile", &O::profile, on_or_off(), free_to_change, "Prints the time per kernel.");
}

std::string suggest_key(std::string_view name) {
  const std::string_view leaf = name.substr(name.rfind('.') + 1);
  Texts names;
  for (const Key& key : deck_keys()) names.push_back(key.name);
  std::string closest = nearest(name, names);
  if (is_misspelling(name, closest)) return closest;
  for (const Key& key : deck_keys()) {
    if (key.leaf() == leaf) return key.name;
  }
  for (const auto& [other, ours] : other_names) {
    if (edit_distance(leaf.substr(0, 64), other) <= 1) return std::string(ours);
  }
  return closest;
}

}  // namespace

const std::vector<Key>& deck_keys() {
  static const std::vector<Key> table = [] {
    std::vector<Key> keys;
    for (const auto add : {add_model_keys, add_data_keys, add_train_keys, add_optimizer_keys,
                           add_layout_keys, add_moe_keys, add_checkpoint_keys, add_run_keys}) {
      add(keys);
    }
    return keys;
  }();
  return table;
}

const Key& find_key(std::string_view name) {
  const auto found = std::ranges::find(deck_keys(), name, &Key::name);
  if (found != deck_keys().end()) return *found;
  refuse("there is no key {:.80}. Did you mean {}?", name, suggest_key(name));
}

}  // namespace weft
