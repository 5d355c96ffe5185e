#include "cli/run_history.h"

#include <algorithm>

#include "train/output/metrics.h"

namespace weft {
namespace {

constexpr size_t most_curves = 64;
/// Further sources are left out of the page, whose other curves are still worth showing.
constexpr size_t most_source_curves = 256;

void merge(Curve::Bin& into, const Curve::Bin& next) {
  into.count += next.count;
  const double weight = static_cast<double>(next.count) / static_cast<double>(into.count);
  into.step += weight * (next.step - into.step);
  into.tokens += weight * (next.tokens - into.tokens);
  into.value += weight * (next.value - into.value);
  into.least = std::min(into.least, next.least);
  into.most = std::max(into.most, next.most);
}

/// A field counts only if it has a number for each of the layers that its first line had.
void add_layers(RunHistory& history, double step, double tokens, const MetricsLine& line) {
  constexpr size_t most_layers = 1024;
  constexpr size_t bins_by_layer = 128;
  for (const char* name : {"layer_grad_norm", "layer_weight_norm", "layer_update_norm"}) {
    const auto norms = line.find(name);
    if (norms == line.end() || !norms->is_array() || norms->empty() ||
        norms->size() > most_layers ||
        !std::all_of(norms->begin(), norms->end(),
                     [](const auto& norm) { return norm.is_number(); })) {
      continue;
    }
    std::vector<Curve>& curves =
        history.layers.try_emplace(name, norms->size(), Curve(bins_by_layer)).first->second;
    if (curves.size() != norms->size()) continue;
    for (size_t layer = 0; layer < curves.size(); ++layer) {
      curves[layer].add(step, tokens, (*norms)[layer].get<double>());
    }
  }
}

/// Returns false if the line has more fields than a page can show.
bool add_line(RunHistory& history, int64_t step, const MetricsLine& line) {
  history.last_step = step;
  const auto tokens = line.find("tokens");
  const double tokens_so_far =
      tokens != line.end() && tokens->is_number() ? tokens->get<double>() : 0;
  if (line.contains("resumed") && line["resumed"] == true) history.restarts.push_back(step);
  add_layers(history, static_cast<double>(step), tokens_so_far, line);
  for (const auto& [name, value] : scalars_of(line)) {
    if (!history.curves.contains(name)) {
      const bool is_source = name.starts_with(source_scalar_prefix);
      const auto alike =
          static_cast<size_t>(std::ranges::count_if(history.curves, [&](const auto& curve) {
            return curve.first.starts_with(source_scalar_prefix) == is_source;
          }));
      if (is_source && alike == most_source_curves) continue;
      if (!is_source && alike == most_curves) return false;
    }
    history.curves[name].add(static_cast<double>(step), tokens_so_far, value);
  }
  return true;
}

}  // namespace

void Curve::add(double step, double tokens, double value) {
  last_value_ = value;
  const Bin single{1, step, tokens, value, value, value};
  if (!bins_.empty() && bins_.back().count < bin_size_) return merge(bins_.back(), single);
  if (bins_.size() == capacity_) {
    for (size_t i = 0; i < capacity_ / 2; ++i) {
      bins_[i] = bins_[2 * i];
      merge(bins_[i], bins_[2 * i + 1]);
    }
    bins_.resize(capacity_ / 2);
    bin_size_ *= 2;
  }
  bins_.push_back(single);
}

RunHistory read_history(const std::filesystem::path& run_dir) {
  const std::filesystem::path path = run_dir / metrics_file_name;
  if (!path_exists(path))
    refuse("cannot read {}. Name the run.dir of a run that has begun", path.string());
  RunHistory history;
  read_metrics(run_dir, [&](std::string_view text, int64_t step) {
    if (step > 0 && add_line(history, step, MetricsLine::parse(text))) return;
    const bool is_blank = text.find_first_not_of(" \r\n") == text.npos;
    if (!is_blank && text.ends_with('\n')) ++history.damaged_lines;
  });
  if (history.last_step == 0) refuse("{} holds no step yet", path.string());
  return history;
}

}  // namespace weft
