// Each step rounds to fp32 where transformers does. An angle is a frequency times a position, so in
// long contexts even the last bit of a frequency shows in the loss.
#include "architecture/families/llama.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <numbers>

#include "architecture/families/spelling.h"

namespace weft::families {
namespace {

constexpr double two_pi = 2 * std::numbers::pi;
constexpr double max_factor = 1e9;

float fp32(double value) { return static_cast<float>(value); }

struct Scaling {
  const Fields& model;
  const Fields& options;
  double theta;
  int64_t head_size;  ///< Only the part that RoPE turns.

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

RotaryConfig longrope(const Scaling& scaling) {
  const Fields& options = scaling.options;
  const auto divided_by = [&](const std::string& key) {
    std::vector<float> values = options.factors(key, scaling.head_size / 2);
    for (int64_t pair = 0; pair < std::ssize(values); ++pair) {
      values[pair] = 1 / (values[pair] * period(scaling.theta, pair, scaling.head_size));
    }
    return values;
  };
  const double length = scaling.original_length();
  const double factor = scaling.option_or("factor", scaling.length() / length);
  const double gain = factor <= 1 ? 1 : std::sqrt(1 + std::log(factor) / std::log(length));
  return {.frequencies = divided_by("short_factor"),
          .amplitude = fp32(scaling.option_or("attention_factor", gain)),
          .original_length = static_cast<int64_t>(length),
          .long_frequencies = divided_by("long_factor")};
}

struct Kind {
  std::string_view name;
  RotaryConfig (*compute)(const Scaling&);
  std::vector<std::string> options;
};

Kind kind_of(const Fields& options) {
  const std::string key = options.has("rope_type") ? "rope_type" : "type";
  const std::string name = options.has(key) ? options.text(key) : "default";
  const Kind kinds[] = {
      {"default", unscaled, {}},
      {"linear", linear, {"factor"}},
      {"llama3", llama3, {"factor", "low_freq_factor", "high_freq_factor"}},
      {"yarn",
       yarn,
       {"factor", "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim",
        "truncate"}},
      {"longrope", longrope, {"short_factor", "long_factor", "factor", "attention_factor"}}};
  for (const Kind& kind : kinds) {
    if (kind.name == (name == "su" ? "longrope" : name)) return kind;
  }
  options.reject(key, "weft has only default, linear, llama3, yarn and longrope");
}

constexpr const char* growth_option = "llama_4_scaling_beta";

/// Whether the family scales its queries by their position.
bool grows_queries(const Fields& fields) {
  const std::optional<Fields> options = fields.defaults().object("rope_parameters");
  return options && options->has(growth_option);
}

void refuse_unknown_options(const Fields& fields, const Fields& options, Kind kind) {
  kind.options.insert(kind.options.end(),
                      {"rope_type", "type", "rope_theta", "original_max_position_embeddings"});
  if (grows_queries(fields)) {
    kind.options.insert(kind.options.end(), {growth_option, "max_position_embeddings"});
  }
  // Qwen's options for images change nothing for text, where all three positions are equal.
  if (fields.declares("linear_conv_kernel_dim")) {
    kind.options.insert(kind.options.end(), {"mrope_section", "mrope_interleaved"});
  }
  for (const std::string& key : options.keys()) {
    if (key == "partial_rotary_factor") continue;
    if (std::find(kind.options.begin(), kind.options.end(), key) == kind.options.end()) {
      options.reject(key, fmt::format("RoPE of type {} takes only {}. Set it to null", kind.name,
                                      fmt::join(kind.options, ", ")));
    }
  }
}

/// A family may turn only a part of each head if it has a default for that share.
int64_t turned_size(const Fields& fields, const std::optional<Fields>& options, int64_t head_size) {
  const std::string option = "partial_rotary_factor";
  const std::string own = fields.declares("rotary_pct") ? "rotary_pct" : option;
  const bool is_option = options && options->has(option);
  const Fields& holder = is_option ? *options : fields;
  const std::string& key = is_option ? option : own;
  const double share = holder.has(key) ? holder.number(key, 0, 1) : 1;
  if (share != 1 && !fields.defaults().has(own)) {
    holder.reject(key, "this family rotates whole heads only");
  }
  const auto size = static_cast<int64_t>(static_cast<double>(head_size) * share);
  if (size == 0 || size % 2 != 0) {
    holder.reject(key, fmt::format("that turns {} of a head's {} elements, and RoPE needs pairs",
                                   size, head_size));
  }
  return size;
}

double theta_of(const Fields& fields, const std::string& key = "rope_theta") {
  const double theta = fields.positive(key);
  if (theta <= 1) fields.reject(key, "must exceed 1");
  return theta;
}

/// `theta` applies unless the options have their own.
template <class Theta>
RotaryConfig rotary_from(const Fields& fields, const std::optional<Fields>& options,
                         int64_t head_size, const Theta& theta) {
  const int64_t size = turned_size(fields, options, head_size);
  if (!options) return plain(theta(), size);
  const Kind kind = kind_of(*options);
  refuse_unknown_options(fields, *options, kind);
  const Scaling scaling{fields, *options, options->has("rope_theta") ? theta_of(*options) : theta(),
                        size};
  RotaryConfig rotary = kind.compute(scaling);
  for (const float frequency : rotary.frequencies) {
    if (!std::isfinite(frequency)) refuse("config.json: the RoPE scaling overflows fp32.");
  }
  if (options->has(growth_option)) {
    rotary.query_growth = fp32(scaling.option_or(growth_option, 0));
    rotary.original_length = static_cast<int64_t>(scaling.original_length());
  }
  return rotary;
}

std::optional<Fields> main_options(const Fields& fields) {
  std::optional<Fields> options = fields.object("rope_scaling");
  if (options) return options;
  return fields.object("rope_parameters");
}

}  // namespace

RotaryConfig read_rotary(const Fields& fields, int64_t head_size) {
  return rotary_from(fields, main_options(fields), head_size, [&] {
    return theta_of(fields, fields.declares("rotary_emb_base") ? "rotary_emb_base" : "rope_theta");
  });
}

void add_local_rotary(const Fields& fields, ModelConfig& config) {
  // Without a key of their own, transformers gives these layers the default of rope_theta.
  config.local_rotary = rotary_from(fields, fields.object(local_rope_key), config.head_size, [&] {
    const std::string key = "rope_local_base_freq";
    return fields.declares(key) ? theta_of(fields, key) : theta_of(fields.defaults());
  });
  for (LayerConfig& layer : config.layers) {
    if (layer.window > 0) layer.rope = Rope::local;
  }
}

double yarn_attention_gain(const Fields& fields) {
  const std::optional<Fields> options = main_options(fields);
  if (!options || !options->has("mscale_all_dim")) return 1;
  const double factor = std::max(options->positive("factor"), 1.0);
  return 0.1 * options->number("mscale_all_dim", 0, max_factor) * std::log(factor) + 1;
}

}  // namespace weft::families
