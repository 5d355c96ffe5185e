// A group's experts share one router row, so a token picks whole groups and gives each of a group's
// G slices the same gate. The gates sum to 1, so a gain of G on the slices' outputs restores the
// dense MLP. It must come after the activation, which is not linear.
#include "hub/upcycle.h"

#include <bit>
#include <cmath>
#include <nlohmann/json.hpp>
#include <numbers>

#include "architecture/families/families.h"
#include "architecture/families/fields.h"
#include "architecture/inventory.h"
#include "data/draws.h"
#include "hub/whole_weights.h"
#include "io/json_file.h"

namespace weft {
namespace {

/// Uses the Box-Muller transform.
double standard_normal(const std::array<uint64_t, 4>& bits) {
  return std::sqrt(-2 * std::log(1 - unit_fraction(bits[0]))) *
         std::cos(2 * std::numbers::pi * unit_fraction(bits[1]));
}

class UpcycledWeights final : public TensorSource {
 public:
  UpcycledWeights(StrictWeights weights, const ModelConfig& dense, const ModelConfig& sparse,
                  const UpcycleOptions& options)
      : dense_(std::move(weights)),
        options_(options),
        deviation_(dense.initializer_range),
        tensors_(named_tensors(sparse)) {
    for (int64_t layer = 0; layer < std::ssize(sparse.layers); ++layer) {
      routers_[block_module(sparse, layer, sparse.names.router) + ".weight"] = layer;
      for (int64_t expert = 0; expert < options.experts; ++expert) {
        add_expert(dense, sparse, layer, expert);
      }
    }
    for (const std::string& name : dense_.absent()) {
      std::erase_if(tensors_, [&](const NamedTensor& tensor) { return tensor.name == name; });
    }
  }

  std::vector<NamedTensor> tensors() const override { return tensors_; }

  void read(const std::string& name, const Box& box, const Tensor& out) override {
    if (const auto router = routers_.find(name); router != routers_.end()) {
      draw_router(router->second, box, out);
    } else if (const auto slice = slices_.find(name); slice != slices_.end()) {
      read_slice(slice->second, box, out);
    } else {
      dense_.read(name, box, out);
    }
  }

 private:
  /// Where an expert's tensor starts in a dense one, with both seen as [out, in].
  struct Slice {
    std::string name;
    int64_t row = 0;
    int64_t col = 0;
    bool transposed = false;
    float gain = 1;
  };

  void add_expert(const ModelConfig& dense, const ModelConfig& sparse, int64_t layer,
                  int64_t expert) {
    const int64_t first = expert % options_.granularity * sparse.moe.expert_width;
    const bool transposed = dense.transposed_matrices;
    for (size_t part = 0; part < sparse.names.expert_in.size(); ++part) {
      // In a fused matrix, the up projection follows the gate.
      const bool follows = part == dense.names.mlp_in.size();
      const int64_t start = first + (follows ? dense.mlp_width : 0);
      const std::string from = block_module(dense, layer, dense.names.mlp_in[follows ? 0 : part]);
      const std::string to = expert_module(sparse, layer, expert, sparse.names.expert_in[part]);
      slices_[to + ".weight"] = {.name = from + ".weight", .row = start, .transposed = transposed};
      slices_[to + ".bias"] = {.name = from + ".bias", .col = start};
    }
    const std::string from = block_module(dense, layer, dense.names.mlp_out);
    const std::string to = expert_module(sparse, layer, expert, sparse.names.expert_out);
    slices_[to + ".weight"] = {.name = from + ".weight",
                               .col = first,
                               .transposed = transposed,
                               .gain = static_cast<float>(options_.granularity)};
    slices_[to + ".bias"] = {.name = from + ".bias"};
  }

  void read_slice(const Slice& slice, const Box& box, const Tensor& out) {
    Box from{slice.row + box.row, slice.col + box.col, box.rows, box.cols};
    if (slice.transposed) from = {from.col, from.row, from.cols, from.rows};
    buffer_.resize(box.size());
    dense_.read(slice.name, from, Tensor::over(buffer_.data(), DType::fp32, from.rows, from.cols));
    for (int64_t row = 0; row < box.rows; ++row) {
      for (int64_t col = 0; col < box.cols; ++col) {
        const int64_t index = slice.transposed ? col * box.rows + row : row * box.cols + col;
        out.as<float>()[row * out.stride + col] = slice.gain * buffer_[index];
      }
    }
  }

  void draw_router(int64_t layer, const Box& box, const Tensor& out) const {
    for (int64_t row = 0; row < box.rows; ++row) {
      const int64_t group = (box.row + row) / options_.granularity;
      for (int64_t col = 0; col < box.cols; ++col) {
        const auto bits =
            draw(options_.seed, DrawPurpose::router, {layer, group, box.col + col, 0});
        out.as<float>()[row * out.stride + col] =
            deviation_ * static_cast<float>(standard_normal(bits));
      }
    }
  }

  StrictWeights dense_;
  UpcycleOptions options_;
  float deviation_;
  std::vector<NamedTensor> tensors_;
  std::map<std::string, int64_t> routers_;  ///< Maps a router's name to its layer.
  std::map<std::string, Slice> slices_;
  std::vector<float> buffer_;
};

void check_options(const ModelConfig& dense, const UpcycleOptions& options) {
  const int64_t most =
      std::min(families::max_experts, families::max_experts_in_model / std::ssize(dense.layers));
  if (options.experts > most) {
    refuse("--experts is {}, but this model can have at most {}.", options.experts, most);
  }
  if (options.top_k > options.experts) {
    refuse("--top-k is {}, but must not exceed --experts, which is {}.", options.top_k,
           options.experts);
  }
  if (options.experts % options.granularity != 0 || options.top_k % options.granularity != 0) {
    refuse(
        "--experts and --top-k count slices of an MLP, so both must be multiples of "
        "--granularity, which is {}.",
        options.granularity);
  }
  if (dense.mlp_width % options.granularity != 0) {
    refuse("--granularity is {}, but must divide the MLP's width, which is {}.",
           options.granularity, dense.mlp_width);
  }
}

}  // namespace

ModelFiles upcycle(const ModelFiles& dense, const UpcycleOptions& options,
                   std::vector<std::string>& left_out) {
  const nlohmann::json dense_config = config_of_weights(dense);
  const ModelConfig shape = model_config(dense_config);
  if (!shape.names.router.empty()) {
    refuse("{} already has experts. Name a dense model.", dense.origin.string());
  }
  if (shape.bidirectional) {
    refuse("{} is a {} model, and only decoders can have experts. Name a causal model.",
           dense.origin.string(), shape.family);
  }
  check_options(shape, options);
  const nlohmann::json config =
      config_with_experts(dense_config, {.experts = options.experts,
                                         .top_k = options.top_k,
                                         .expert_width = shape.mlp_width / options.granularity});
  StrictWeights weights = whole_weights(dense, shape);
  left_out = weights.unused();
  if (!weights.other_modalities().empty()) left_out.emplace_back("the vision tower");
  const bool gain_is_exact = std::has_single_bit(static_cast<uint64_t>(options.granularity));
  return {
      dense.origin, json_file_text(config), dense.side_files,
      std::make_unique<UpcycledWeights>(std::move(weights), shape, model_config(config), options),
      gain_is_exact ? dense.dtype : DType::fp32};
}

}  // namespace weft
