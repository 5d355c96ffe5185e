#include "hub/expert_factors.h"

#include <algorithm>
#include <array>
#include <deque>
#include <functional>
#include <map>

#include "hub/tensor_matching.h"

namespace weft {
namespace {

using FactorValues = std::vector<float>;

FactorValues read_factor_values(TensorSource& source, const NamedTensor& tensor) {
  FactorValues values(tensor.size());
  source.read(tensor.name, {0, 0, tensor.rows(), tensor.cols()},
              Tensor::over(values.data(), DType::fp32, tensor.rows(), tensor.cols()));
  return values;
}

/// Tensors that are each computed whole. Readers go layer by layer, so keeping the last few spares
/// nearly all repeated work.
class ComputedTensors final : public TensorSource {
 public:
  void add(const NamedTensor& tensor, std::function<FactorValues()> compute) {
    entries_[tensor.name] = {tensor, std::move(compute)};
  }

  /// The result stays valid until the next call.
  const FactorValues& values(const std::string& name) {
    constexpr size_t most_kept = 4;  // A layer has this many stacks.
    for (const auto& [kept_name, kept] : recent_) {
      if (kept_name == name) return kept;
    }
    if (recent_.size() == most_kept) recent_.pop_front();
    return recent_.emplace_back(name, entries_.at(name).second()).second;
  }

  std::vector<NamedTensor> tensors() const override {
    std::vector<NamedTensor> tensors;
    tensors.reserve(entries_.size());
    for (const auto& [name, entry] : entries_) tensors.push_back(entry.first);
    return tensors;
  }

  void read(const std::string& name, const Box& box, const Tensor& out) override {
    const int64_t cols = entries_.at(name).first.cols();
    const float* first = values(name).data() + box.row * cols + box.col;
    for (int64_t row = 0; row < box.rows; ++row) {
      std::copy_n(first + row * cols, box.cols, out.as<float>() + row * out.stride);
    }
  }

 private:
  std::map<std::string, std::pair<NamedTensor, std::function<FactorValues()>>> entries_;
  std::deque<std::pair<std::string, FactorValues>> recent_;
};

/// The matrices in one of a layer's two fused tensors. Each expert has one for each part.
struct FusedExperts {
  std::string prefix;  ///< That of the experts' own modules, up to the expert's number.
  std::vector<std::string> parts;
  int64_t experts;
  int64_t inputs;
  int64_t outputs;  ///< Those of one part.
  bool alternates;  ///< Whether the parts' outputs alternate, instead of following each other.

  int64_t count() const { return std::ssize(parts); }
  int64_t row_of(int64_t part, int64_t output) const {
    return alternates ? output * count() + part : part * outputs + output;
  }
  std::string module(int64_t expert, int64_t part) const {
    return fmt::format("{}{}.{}", prefix, expert, parts[part]);
  }
  NamedTensor a_of(int64_t expert, int64_t part, int64_t rank) const {
    return {module(expert, part) + AdapterConfig::a_suffix, {rank, inputs}};
  }
  NamedTensor b_of(int64_t expert, int64_t part, int64_t rank) const {
    return {module(expert, part) + AdapterConfig::b_suffix, {outputs, rank}};
  }
  NamedTensor stacked_a(const std::string& wrapper, int64_t rank) const {
    return {wrapper + AdapterConfig::a_suffix, {experts * rank, inputs}};
  }
  NamedTensor stacked_b(const std::string& wrapper, int64_t rank) const {
    return {wrapper + AdapterConfig::b_suffix, {count() * outputs, rank * experts}};
  }
};

/// Returns gate_up_proj and down_proj.
std::array<FusedExperts, 2> fused_experts(const ModelConfig& config, int64_t layer) {
  const MoeConfig& moe = config.moe;
  const TensorNames& names = config.names;
  const std::string prefix = block_module(config, layer, names.expert);
  return {FusedExperts{prefix, names.expert_in, moe.experts, config.hidden, moe.expert_width,
                       moe.stacked_on_disk},
          FusedExperts{
              prefix, {names.expert_out}, moe.experts, moe.expert_width, config.hidden, false}};
}

/// PEFT wraps the experts' module once for each tensor, with gate_up_proj's wrapper innermost.
std::array<std::string, 2> wrappers_of(const ModelConfig& config, int64_t layer) {
  const std::string module = fused_experts_module(config, layer);
  return {module + ".base_layer", module};
}

/// The factors that PEFT stored for one fused tensor.
struct FactorStack {
  FusedExperts fused;
  std::string wrapper;
  int64_t rank;
  double gain;  ///< Its scale, as a multiple of the adapter's.
  bool has_separate_parts = false;

  int64_t part_rank() const { return has_separate_parts ? rank / fused.count() : rank; }
  int64_t first_rank(int64_t part) const { return has_separate_parts ? part * part_rank() : 0; }
};

/// Whether each part's outputs read only an equal share of the ranks, which is that part's own.
bool is_block_diagonal(TensorSource& stored, const FactorStack& stack) {
  const FusedExperts& fused = stack.fused;
  const NamedTensor b = fused.stacked_b(stack.wrapper, stack.rank);
  const FactorValues values = read_factor_values(stored, b);
  const int64_t share = b.cols() / fused.count();
  for (int64_t part = 0; part < fused.count(); ++part) {
    for (int64_t output = 0; output < fused.outputs; ++output) {
      const float* row = &values[fused.row_of(part, output) * b.cols()];
      for (int64_t col = 0; col < b.cols(); ++col) {
        if (col / share != part && row[col] != 0) return false;
      }
    }
  }
  return true;
}

/// Takes the stacks out of `factors`, and refuses a misshapen one.
std::vector<FactorStack> take_stacks(std::map<std::string, NamedTensor>& factors,
                                     const ModelConfig& config, const AdapterSettings& settings,
                                     const std::string& origin) {
  std::vector<FactorStack> stacks;
  for (int64_t layer = 0; layer < std::ssize(config.layers); ++layer) {
    if (!config.layers[layer].has_experts) continue;
    const auto [gate_up, down] = fused_experts(config, layer);
    for (const std::string& wrapper : wrappers_of(config, layer)) {
      const auto a = factors.find(wrapper + AdapterConfig::a_suffix);
      const auto b = factors.find(wrapper + AdapterConfig::b_suffix);
      if (a == factors.end() || b == factors.end()) continue;
      // A single wrapper can be for either tensor, so only the shapes tell.
      const bool is_down = a->second.cols() == down.inputs && b->second.rows() == down.outputs;
      const FactorStack& stack = stacks.emplace_back(
          is_down ? FactorStack{down, wrapper, settings.rank, 1}
                  : FactorStack{gate_up, wrapper, settings.gate_up_rank, settings.gate_up_gain});
      require_shape(a->second, stack.fused.stacked_a(wrapper, stack.rank).shape, origin);
      require_shape(b->second, stack.fused.stacked_b(wrapper, stack.rank).shape, origin);
      factors.erase(a);
      factors.erase(b);
    }
  }
  return stacks;
}

void add_unstacked(ComputedTensors& out, const std::shared_ptr<ComputedTensors>& stored,
                   const std::shared_ptr<const FactorStack>& stack, int64_t expert, int64_t part,
                   int64_t rank) {
  out.add(stack->fused.a_of(expert, part, rank), [=] {
    const int64_t inputs = stack->fused.inputs;
    const FactorValues& all = stored->values(stack->wrapper + AdapterConfig::a_suffix);
    FactorValues a(rank * inputs);
    std::copy_n(&all[(expert * stack->rank + stack->first_rank(part)) * inputs],
                stack->part_rank() * inputs, a.begin());
    return a;
  });
  out.add(stack->fused.b_of(expert, part, rank), [=] {
    const FusedExperts& fused = stack->fused;
    const FactorValues& all = stored->values(stack->wrapper + AdapterConfig::b_suffix);
    FactorValues b(fused.outputs * rank);
    for (int64_t output = 0; output < fused.outputs; ++output) {
      const int64_t first = fused.row_of(part, output) * stack->rank + stack->first_rank(part);
      for (int64_t k = 0; k < stack->part_rank(); ++k) {
        b[output * rank + k] =
            static_cast<float>(stack->gain * all[(first + k) * fused.experts + expert]);
      }
    }
    return b;
  });
}

void add_padded(ComputedTensors& out, const std::shared_ptr<TensorSource>& stored,
                const NamedTensor& factor, int64_t stored_rank, int64_t rank,
                const std::string& origin) {
  const bool is_a = factor.name.ends_with(AdapterConfig::a_suffix);
  const auto shape_at = [&](int64_t size) {
    return is_a ? std::vector{size, factor.cols()} : std::vector{factor.rows(), size};
  };
  require_shape(factor, shape_at(stored_rank), origin);
  const NamedTensor padded{factor.name, shape_at(rank)};
  out.add(padded, [=] {
    FactorValues values(padded.size());
    const Tensor all = Tensor::over(values.data(), DType::fp32, padded.rows(), padded.cols());
    stored->read(factor.name, {0, 0, factor.rows(), factor.cols()},
                 all.row_range(0, factor.rows()).col_range(0, factor.cols()));
    return values;
  });
}

/// `each` has the factors of all of the fused matrices.
void add_stacked(ComputedTensors& out, const std::shared_ptr<ComputedTensors>& each,
                 const FusedExperts& fused, const std::string& wrapper, int64_t rank) {
  const int64_t count = fused.count();
  out.add(fused.stacked_a(wrapper, count * rank), [=] {
    FactorValues all;
    for (int64_t index = 0; index < fused.experts * count; ++index) {
      const FactorValues& a = each->values(fused.a_of(index / count, index % count, rank).name);
      all.insert(all.end(), a.begin(), a.end());
    }
    return all;
  });
  const NamedTensor stacked_b = fused.stacked_b(wrapper, count * rank);
  out.add(stacked_b, [=] {
    FactorValues all(stacked_b.size());
    for (int64_t index = 0; index < fused.experts * count; ++index) {
      const int64_t expert = index / count;
      const int64_t part = index % count;
      const FactorValues& b = each->values(fused.b_of(expert, part, rank).name);
      for (int64_t at = 0; at < std::ssize(b); ++at) {
        const int64_t first = (fused.row_of(part, at / rank) * count + part) * rank;
        all[(first + at % rank) * fused.experts + expert] = b[at];
      }
    }
    return all;
  });
}

}  // namespace

bool needs_stacked_factors(const ModelConfig& config) {
  return config.moe.stacked_on_disk || config.family == "qwen3_5_moe_text";
}

std::vector<int64_t> layers_with_adapted_experts(const std::set<std::string>& modules,
                                                 const ModelConfig& config) {
  std::vector<int64_t> layers;
  for (int64_t layer = 0; layer < std::ssize(config.layers); ++layer) {
    if (!config.layers[layer].has_experts) continue;
    const std::string prefix = block_module(config, layer, config.names.expert);
    const auto next = modules.lower_bound(prefix);
    if (next != modules.end() && next->starts_with(prefix)) layers.push_back(layer);
  }
  return layers;
}

std::string fused_experts_module(const ModelConfig& config, int64_t layer) {
  return block_module(config, layer, "mlp.experts");
}

std::shared_ptr<TensorSource> unstack_factors(const std::shared_ptr<TensorSource>& stored,
                                              const ModelConfig& config, AdapterSettings& settings,
                                              const std::string& origin) {
  std::map<std::string, NamedTensor> factors;
  const auto whole = std::make_shared<ComputedTensors>();
  for (const NamedTensor& tensor : stored->tensors()) {
    if (!AdapterConfig::is_factor(tensor.name)) continue;
    factors[tensor.name] = tensor;
    whole->add(tensor, [=] { return read_factor_values(*stored, tensor); });
  }
  std::vector<FactorStack> stacks = take_stacks(factors, config, settings, origin);
  int64_t rank = settings.rank;
  for (FactorStack& stack : stacks) {
    stack.has_separate_parts = stack.rank > rank &&
                               stack.rank == stack.fused.count() * settings.rank &&
                               is_block_diagonal(*stored, stack);
    rank = std::max(rank, stack.part_rank());
  }

  auto result = std::make_shared<ComputedTensors>();
  for (const auto& [name, factor] : factors) {
    add_padded(*result, stored, factor, settings.rank, rank, origin);
  }
  for (const FactorStack& stack : stacks) {
    const auto shared = std::make_shared<const FactorStack>(stack);
    const int64_t count = stack.fused.count();
    for (int64_t index = 0; index < stack.fused.experts * count; ++index) {
      add_unstacked(*result, whole, shared, index / count, index % count, rank);
    }
  }
  settings.alpha *= static_cast<double>(rank) / static_cast<double>(settings.rank);
  settings.rank = rank;
  return result;
}

std::shared_ptr<TensorSource> exported_expert_factors(const std::shared_ptr<TensorSource>& stored,
                                                      const ModelConfig& config,
                                                      AdapterSettings& settings) {
  const int64_t rank = settings.rank;
  const auto each = std::make_shared<ComputedTensors>();
  const auto stacked = std::make_shared<ComputedTensors>();
  const auto add_matrix = [&](const FusedExperts& fused, int64_t expert, int64_t part) {
    const bool is_new = settings.modules.insert(fused.module(expert, part)).second;
    for (const auto& factor : {fused.a_of(expert, part, rank), fused.b_of(expert, part, rank)}) {
      each->add(factor, [=] {
        return is_new ? FactorValues(factor.size()) : read_factor_values(*stored, factor);
      });
    }
  };
  for (const int64_t layer : layers_with_adapted_experts(settings.modules, config)) {
    const std::array<FusedExperts, 2> tensors = fused_experts(config, layer);
    for (size_t tensor = 0; tensor < tensors.size(); ++tensor) {
      const FusedExperts& fused = tensors[tensor];
      for (int64_t index = 0; index < fused.experts * fused.count(); ++index) {
        add_matrix(fused, index / fused.count(), index % fused.count());
      }
      add_stacked(*stacked, each, fused, wrappers_of(config, layer)[tensor], rank);
    }
  }
  return needs_stacked_factors(config) ? stacked : each;
}

}  // namespace weft
