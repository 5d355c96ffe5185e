// Each step rounds to fp32 where transformers does. An angle is a frequency times a position, so in
// long contexts even the last bit of a frequency shows in the loss.
#include "architecture/families/llama.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <numbers>

namespace weft::families {
namespace {

constexpr double two_pi = 2 * std::numbers::pi;
constexpr double max_factor = 1e9;

float fp32(double value) { return static_cast<float>(value); }

struct Scaling {
  const Fields& model;
  const Fields& options;
  double theta;
  int64_t head_size;

  /// The context length that the model had before RoPE scaling.
  double original_length() const {
    const std::string key = "original_max_position_embeddings";
    if (model.has(key)) return static_cast<double>(model.count(key, max_positions));
    if (options.has(key)) return static_cast<double>(options.count(key, max_positions));
    return length();
  }
  double length() const {
    return static_cast<double>(model.count("max_position_embeddings", max_positions));
  }
  /// transformers treats an option of zero as one that is not given.
  double option_or(const std::string& key, double otherwise) const {
    const double value = options.has(key) ? options.number(key, 0, max_factor) : 0;
    return value == 0 ? otherwise : value;
  }
};

/// Returns the inverse frequency of one pair, in positions per radian.
float period(double theta, int64_t pair, int64_t head_size) {
  return std::pow(fp32(theta), static_cast<float>(2 * pair) / static_cast<float>(head_size));
}

RotaryConfig plain(double theta, int64_t head_size) {
  RotaryConfig rotary;
  for (int64_t pair = 0; pair < head_size / 2; ++pair) {
    rotary.frequencies.push_back(1 / period(theta, pair, head_size));
  }
  return rotary;
}

RotaryConfig unscaled(const Scaling& scaling) { return plain(scaling.theta, scaling.head_size); }

RotaryConfig linear(const Scaling& scaling) {
  RotaryConfig rotary = unscaled(scaling);
  const float factor = fp32(scaling.options.positive("factor"));
  for (float& frequency : rotary.frequencies) frequency /= factor;
  return rotary;
}

RotaryConfig llama3(const Scaling& scaling) {
  const float factor = fp32(scaling.options.positive("factor"));
  const double low = scaling.options.positive("low_freq_factor");
  const double high = scaling.options.positive("high_freq_factor");
  if (high <= low) scaling.options.reject("high_freq_factor", "must exceed low_freq_factor");
  const double length = scaling.original_length();

  RotaryConfig rotary = unscaled(scaling);
  for (float& frequency : rotary.frequencies) {
    // PyTorch divides a number by a tensor by way of the reciprocal.
    const float wavelength = 1 / frequency * fp32(two_pi);
    if (wavelength > fp32(length / low)) {
      frequency /= factor;
    } else if (wavelength >= fp32(length / high)) {
      const float kept = (1 / wavelength * fp32(length) - fp32(low)) / fp32(high - low);
      frequency = (1 - kept) * frequency / factor + kept * frequency;
    }
  }
  return rotary;
}

float yarn_amplitude(const Scaling& scaling, double factor) {
  if (scaling.options.has("attention_factor")) {
    return fp32(scaling.options.positive("attention_factor"));
  }
  const auto gain = [&](double slope) {
    return factor <= 1 ? 1 : 0.1 * slope * std::log(factor) + 1;
  };
  const double slope = scaling.option_or("mscale", 0);
  const double common_slope = scaling.option_or("mscale_all_dim", 0);
  return fp32(slope != 0 && common_slope != 0 ? gain(slope) / gain(common_slope) : gain(1));
}

/// The pairs between which YaRN passes from keeping a frequency to dividing it.
std::pair<double, double> yarn_ramp(const Scaling& scaling) {
  const auto size = static_cast<double>(scaling.head_size);
  const auto pair_with = [&](double turns) {
    return size * std::log(scaling.original_length() / (turns * two_pi)) /
           (2 * std::log(scaling.theta));
  };
  double first = pair_with(scaling.option_or("beta_fast", 32));
  double last = pair_with(scaling.option_or("beta_slow", 1));
  if (!scaling.options.has("truncate") || scaling.options.flag("truncate")) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min(last, size - 1);
  return {first, first == last ? last + 0.001 : last};
}

RotaryConfig yarn(const Scaling& scaling) {
  const double factor = scaling.options.has("factor")
                            ? scaling.options.positive("factor")
                            : scaling.length() / scaling.original_length();
  const auto [first, last] = yarn_ramp(scaling);
  RotaryConfig rotary{.amplitude = yarn_amplitude(scaling, factor)};
  for (int64_t pair = 0; pair < scaling.head_size / 2; ++pair) {
    const float slow = period(scaling.theta, pair, scaling.head_size);
    const float ramp = (static_cast<float>(pair) - fp32(first)) / fp32(last - first);
    const float kept = 1 - std::clamp(ramp, 0.0F, 1.0F);
    rotary.frequencies.push_back(1 / (fp32(factor) * slow) * (1 - kept) + 1 / slow * kept);
  }
  return rotary;
}

struct Kind {
  std::string_view name;
  RotaryConfig (*compute)(const Scaling&);
  std::vector<std::string> options;
};

Kind kind_of(const Fields& options) {
  const std::string key = options.has("rope_type") ? "rope_type" : "type";
  const std::string name = options.has(key) ? options.text(key) : "default";
  const Kind kinds[] = {{"default", unscaled, {}},
                        {"linear", linear, {"factor"}},
                        {"llama3", llama3, {"factor", "low_freq_factor", "high_freq_factor"}},
                        {"yarn",
                         yarn,
                         {"factor", "attention_factor", "beta_fast", "beta_slow", "mscale",
                          "mscale_all_dim", "truncate"}}};
  for (const Kind& kind : kinds) {
    if (kind.name == name) return kind;
  }
  options.reject(key, "weft has only default, linear, llama3 and yarn");
}

void refuse_unknown_options(const Fields& options, Kind kind) {
  kind.options.insert(kind.options.end(),
                      {"rope_type", "type", "rope_theta", "original_max_position_embeddings"});
  for (const std::string& key : options.keys()) {
    if (key == "partial_rotary_factor") continue;
    if (std::find(kind.options.begin(), kind.options.end(), key) == kind.options.end()) {
      options.reject(key, fmt::format("RoPE of type {} takes only {}. Set it to null", kind.name,
                                      fmt::join(kind.options, ", ")));
    }
  }
}

void refuse_partial_rotation(const Fields& fields) {
  const std::string key = "partial_rotary_factor";
  if (fields.has(key) && fields.number(key, 0, 1) != 1) {
    fields.reject(key, "weft rotates whole heads only");
  }
}

double theta_of(const Fields& fields) {
  const double theta = fields.positive("rope_theta");
  if (theta <= 1) fields.reject("rope_theta", "must exceed 1");
  return theta;
}

}  // namespace

RotaryConfig read_rotary(const Fields& fields, int64_t head_size) {
  refuse_partial_rotation(fields);
  std::optional<Fields> options = fields.object("rope_scaling");
  if (!options) options = fields.object("rope_parameters");
  if (!options) return plain(theta_of(fields), head_size);

  const Kind kind = kind_of(*options);
  refuse_unknown_options(*options, kind);
  refuse_partial_rotation(*options);
  const double theta = theta_of(options->has("rope_theta") ? *options : fields);
  RotaryConfig rotary = kind.compute({fields, *options, theta, head_size});
  for (const float frequency : rotary.frequencies) {
    if (!std::isfinite(frequency)) refuse("config.json: the RoPE scaling overflows fp32.");
  }
  return rotary;
}

}  // namespace weft::families
