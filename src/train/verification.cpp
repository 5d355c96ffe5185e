#include "train/commands.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>

#include "architecture/families/families.h"
#include "architecture/inventory.h"
#include "base/units.h"
#include "checkpoint/open_model.h"
#include "checkpoint/resume.h"
#include "engine/memory_limits.h"
#include "engine/step.h"
#include "io/json_file.h"
#include "train/output/summary.h"
#include "train/setup.h"

namespace weft {
namespace {

constexpr double tolerance = 1e-4;
// Some tensors have a true gradient of zero, so an error is taken relative to at least this
// fraction of the global gradient norm.
constexpr double least_divisor = 1e-3;

/// Says where values belong: in this box of the tensor with this index in trained_tensors().
struct Place {
  int64_t tensor = 0;
  Box box;
};

/// The gradient elements that one rank owns. `values` holds the boxes one after another.
struct Gradients {
  std::vector<Place> places;
  std::vector<float> values;
};

std::vector<NamedTensor> trained_tensors(const ModelConfig& config) {
  std::vector<NamedTensor> tensors;
  for (const TensorSpec& spec : tensor_specs(config)) {
    if (!spec.frozen && spec.role != ParameterRole::buffer) tensors.push_back(spec.tensor);
  }
  if (tensors.empty()) refuse("nothing trains in these layers. Raise --layers");
  return tensors;
}

Gradients compute_gradients(Engine& engine, const Batch& batch, const BatchCounts& counts) {
  engine.store().share_weights();
  engine.compute_gradients(batch, 1, gradient_scales(counts, 1, engine.options()));
  engine.device().synchronize();

  std::map<std::string, int64_t> indices;
  for (const NamedTensor& tensor : trained_tensors(engine.options().config)) {
    indices.emplace(tensor.name, indices.size());
  }
  const std::vector<Segment> segments = engine.store().owned_segments(Field::gradient);
  Gradients gradients;
  int64_t size = 0;
  for (const Segment& segment : segments) size += segment.box.size();
  gradients.values.resize(size);
  float* next = gradients.values.data();
  for (const auto& [tensor, box, values, space] : segments) {
    gradients.places.push_back({indices.at(tensor.name), box});
    engine.device().compute().transfer(values, Tensor::over(next, DType::fp32, box.rows, box.cols));
    next += box.size();
  }
  engine.device().compute().synchronize();
  return gradients;
}

template <class T>
void send_vector(World& world, const std::vector<T>& values) {
  const size_t size = values.size();
  world.send(0, std::as_bytes(std::span(&size, 1)));
  world.send(0, std::as_bytes(std::span(values)));
}

template <class T>
std::vector<T> receive_vector(World& world, int from) {
  size_t size = 0;
  world.receive(from, std::as_writable_bytes(std::span(&size, 1)));
  std::vector<T> values(size);
  world.receive(from, std::as_writable_bytes(std::span(values)));
  return values;
}

/// Starts with the full gradients of the single-rank reference, and subtracts each rank's part. An
/// element that no rank owns, or that two ranks own, therefore shows up as an error too.
class Differences {
 public:
  Differences(const ModelConfig& config, const Gradients& reference)
      : tensors_(trained_tensors(config)) {
    for (const NamedTensor& tensor : tensors_) values_.emplace_back(tensor.size());
    add(reference, 1);
    for (const std::vector<float>& values : values_) reference_norms_.push_back(norm(values));
  }

  void add(const Gradients& gradients, float sign) {
    const float* next = gradients.values.data();
    for (const auto& [tensor, box] : gradients.places) {
      for (int64_t row = box.row; row < box.row + box.rows; ++row) {
        float* to = &values_[tensor][row * tensors_[tensor].cols() + box.col];
        for (int64_t col = 0; col < box.cols; ++col) to[col] += sign * *next++;
      }
    }
  }

  /// Prints each tensor that is too far off, and a verdict.
  bool report(const World& world) const {
    const double floor = least_divisor * norm(reference_norms_);
    int64_t failures = 0;
    std::pair<double, std::string> worst{0, tensors_.front().name};
    for (size_t index = 0; index < tensors_.size(); ++index) {
      const double distance = norm(values_[index]);
      const double error = distance == 0 ? 0 : distance / std::max(reference_norms_[index], floor);
      if (error > worst.first || std::isnan(error)) worst = {error, tensors_[index].name};
      if (error <= tolerance) continue;
      ++failures;
      say(world, fmt::format("{}: relative L2 error {:.2e}", tensors_[index].name, error));
    }
    const std::string gradients = format_count(std::ssize(tensors_), "gradient");
    say(world,
        fmt::format("{} within {:.0e} of one rank's; the largest error is {:.2e}, in {}",
                    failures == 0 ? fmt::format("Verified: all {} are", gradients)
                                  : fmt::format("FAILED: {} of {} are not", failures, gradients),
                    tolerance, worst.first, worst.second));
    return failures == 0;
  }

 private:
  template <class T>
  static double norm(const std::vector<T>& values) {
    double squares = 0;
    for (const double value : values) squares += value * value;
    return std::sqrt(squares);
  }

  std::vector<NamedTensor> tensors_;
  std::vector<std::vector<float>> values_;
  std::vector<double> reference_norms_;
};

/// Returns options that run the whole batch on one rank, a sample at a time, with the default
/// memory settings.
EngineOptions one_rank_options(EngineOptions options) {
  const int64_t samples = options.samples_per_step();
  options.micro_batch = 1;
  options.layout = {};
  options.set_global_batch(samples);
  options.memory = {};
  return options;
}

/// Collective. Returns the device memory that the reference needs, and refuses it if that exceeds
/// the limit.
int64_t plan_reference(World& world, const Device& device, const EngineOptions& options,
                       const MemoryOptions& memory) {
  const DeviceLimit limit = device_limit(world, device, memory);
  return agreed(world, [&] {
    const int64_t bytes = fit_memory(options, {}, 0, device.options(), limit.bytes).device_bytes;
    if (bytes <= limit.bytes) return bytes;
    refuse("one rank would need {} for the whole model, but {} is {}. Shrink it with --layers",
           format_bytes(bytes), limit.name(), format_bytes(limit.bytes));
  });
}

Gradients reference_gradients(const EngineOptions& options, const Settings& settings,
                              OpenModel& model, Device& device, Network& network,
                              const BatchCounts& counts) {
  Engine engine(options, 0, device, network);
  load_weights(engine, model);
  return compute_gradients(engine, TrainingStream(settings.data, batch_share(options, 0)).next(),
                           counts);
}

/// Gradients are compared in fp32, and no update follows, so plain SGD saves the moments' memory.
Settings verifying_settings(Settings deck, const OpenModel& model, int ranks) {
  deck.train.precision = deck.memory.reduce_dtype = DType::fp32;
  deck.optimizer = {.name = "sgd"};
  return complete_settings(std::move(deck), model, ranks);
}

}  // namespace

ExitCode verify(World& world, Planner& planner, const Settings& deck,
                std::optional<int64_t> layers) {
  const ChosenModel chosen = choose_model(world, starting_model(deck));
  OpenModel model = agreed(world, [&] {
    const std::string variant = deck.model.path.empty() ? "" : deck.model.variant;
    OpenModel opened(open_model(chosen.path, variant), deck.model);
    if (layers) {
      nlohmann::json config = parse_json(opened.config_text, "config.json");
      keep_first_layers(config, *layers);
      const ModelConfig whole = std::exchange(opened.config, model_config(config));
      opened.config.frozen = whole.frozen;
      opened.config.adapters = whole.adapters;
      opened.config.skipped = whole.skipped;
      opened.config.scaled_init |= deck.model.init == ModelInit::scaled;
    }
    trained_tensors(opened.config);
    return opened;
  });
  Settings settings = agreed(world, [&] { return verifying_settings(deck, model, world.size()); });
  EngineOptions options = engine_options(settings, model.config);

  const std::unique_ptr<Device> device = open_device(world, settings);
  const std::unique_ptr<Network> network = make_network(world, *device);
  planner.choose({world, *device, *network}, settings, options, {});
  connect_groups(world, *network, options);
  const int64_t reference_bytes =
      plan_reference(world, *device, one_rank_options(options), options.memory);
  MemoryPlan plan = reserve_memory(world, *device, *network, options, {});
  const DataOptions data = prepare_sources(world, settings.data, true);
  const Batch batch = agreed(world, [&] {
    return TrainingStream(data, batch_share(options, world.rank()), Fingerprints::skipped).next();
  });
  if (adopt_packing(options, batch.deal.pack_length > 0, false)) {
    plan = reserve_memory(world, *device, *network, options, {});
  }
  world.agree([&] { check_token_types(options.config, batch); });
  BatchCounts counts;
  counts.add(batch);
  counts = sum_counts(world, options.layout, counts);
  if (counts.labelled == 0) {
    throw AgreedError(ExitCode::bad_input,
                      "the first batch has no labelled token, and so no gradient to compare. Raise "
                      "data.sequence-length or change train.seed");
  }

  Gradients own;
  {
    Engine engine(plan.applied_to(options), world.rank(), *device, *network);
    print_summary(world, model, engine, plan);
    print_choice(world, settings);
    world.agree([&] { load_weights(engine, model); });
    own = compute_gradients(engine, batch, counts);
  }
  std::optional<Differences> differences;
  world.agree([&] {
    if (world.rank() != 0) return;
    device->arena(Space::device).reserve(reference_bytes);
    differences.emplace(model.config, reference_gradients(one_rank_options(options), settings,
                                                          model, *device, *network, counts));
    differences->add(own, -1);
  });

  bool passed = true;
  if (differences) {
    for (int rank = 1; rank < world.size(); ++rank) {
      differences->add({receive_vector<Place>(world, rank), receive_vector<float>(world, rank)},
                       -1);
    }
    passed = differences->report(world);
  } else {
    send_vector(world, own.places);
    send_vector(world, own.values);
  }
  return world.any(!passed) ? ExitCode::failed : ExitCode::done;
}

}  // namespace weft
