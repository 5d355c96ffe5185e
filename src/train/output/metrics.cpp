#include "train/output/metrics.h"

#include <fstream>
#include <nlohmann/json.hpp>
#include <vector>

#include "io/atomic_file.h"
#include "io/file.h"
#include "train/output/event_file.h"

namespace weft {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::ordered_json;

Json to_json(const StepMetrics& metrics) {
  Json line = {{"step", metrics.step},
               {"loss", metrics.loss},
               {"grad_norm", metrics.grad_norm},
               {"lr", metrics.lr},
               {"tokens", metrics.tokens},
               {"tokens_per_s", metrics.tokens_per_s},
               {"tflops", metrics.tflops},
               {"device_bytes", metrics.device_bytes},
               {"host_bytes", metrics.host_bytes}};
  const auto add = [&](const char* name, const auto& value) {
    if (value) line[name] = *value;
  };
  add("mfu", metrics.mfu);
  add("balance_loss", metrics.balance_loss);
  add("expert_load_max", metrics.expert_load_max);
  add("loss_scale", metrics.loss_scale);
  add("skipped", metrics.skipped);
  add("valid_loss", metrics.valid_loss);
  add("valid_accuracy", metrics.valid_accuracy);
  add("checkpoint_stall_s", metrics.checkpoint_stall_s);
  return line;
}

std::vector<EventFile::Scalar> scalars_of(const Json& line) {
  std::vector<EventFile::Scalar> scalars;
  for (const auto& [name, value] : line.items()) {
    if (name == "step" || !value.is_number()) continue;
    if (is_placeholder(name, value.get<double>(), line.value("skipped", false))) continue;
    scalars.push_back({name, value.get<float>()});
  }
  return scalars;
}

/// 0 for a line that is torn.
int64_t step_of(const std::string& text) {
  const Json line = Json::parse(text, nullptr, /*allow_exceptions=*/false);
  const auto step = line.find("step");
  return step != line.end() && step->is_number_integer() ? step->get<int64_t>() : 0;
}

void keep_steps_up_to(const fs::path& path, int64_t last_step) {
  if (!fs::exists(path)) return;
  std::ifstream old(path);
  AtomicFile kept(path);
  int64_t previous = 0;
  for (std::string line; std::getline(old, line);) {
    const int64_t step = step_of(line);
    if (step <= previous || step > last_step) continue;
    kept.append(line + '\n');
    previous = step;
  }
  if (!old.eof()) fail("cannot read {}", path.string());
  kept.publish();
}

}  // namespace

struct MetricsLog::Files {
  File lines;
  EventFile events;
};

MetricsLog::MetricsLog(const fs::path& run_dir, int64_t steps_done) : resumed_(steps_done > 0) {
  const fs::path path = run_dir / metrics_file_name;
  keep_steps_up_to(path, steps_done);
  files_ = std::make_unique<Files>(
      Files{File(path, File::Mode::append), EventFile(run_dir, steps_done + 1)});
}

MetricsLog::~MetricsLog() = default;

void MetricsLog::append(const StepMetrics& metrics) {
  Json line = to_json(metrics);
  if (std::exchange(resumed_, false)) line["resumed"] = true;
  files_->lines.append(line.dump() + '\n');
  files_->events.append(metrics.step, scalars_of(line));
}

void MetricsLog::sync() { files_->lines.sync(); }

}  // namespace weft
