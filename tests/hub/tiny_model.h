#pragma once

#include <map>

#include "architecture/inventory.h"
#include "hub/config_text.h"
#include "hub/export.h"
#include "hub/stored_tensor.h"

namespace weft::testing {

/// Tensors whose values follow from their place and seed, and are exact in every float type.
class PatternSource final : public TensorSource {
 public:
  struct Entry {
    std::vector<int64_t> shape;
    int64_t seed = 0;
  };
  std::map<std::string, Entry> entries;
  float scale = 1;

  explicit PatternSource(const std::string& config) {
    for (const NamedTensor& tensor : named_tensors(parse_model_config(config))) {
      entries[tensor.name] = {tensor.shape, std::ssize(entries)};
    }
  }

  std::vector<NamedTensor> tensors() const override {
    std::vector<NamedTensor> tensors;
    tensors.reserve(entries.size());
    for (const auto& [name, entry] : entries) tensors.push_back({name, entry.shape});
    return tensors;
  }

  void read(const std::string& name, const Box& box, const Tensor& out) override {
    const int64_t seed = entries.at(name).seed;
    for (int64_t row = 0; row < box.rows; ++row) {
      for (int64_t col = 0; col < box.cols; ++col) {
        const int64_t value = (seed + 31 * (box.row + row) + 7 * (box.col + col)) % 251;
        out.as<float>()[row * out.stride + col] = scale * static_cast<float>(value - 125);
      }
    }
  }
};

inline std::string tiny_config(const std::vector<std::string>& overrides = {}) {
  return with_overrides(R"({"model_type": "llama", "vocab_size": 11, "hidden_size": 4,
    "num_attention_heads": 2, "num_hidden_layers": 1, "intermediate_size": 6})",
                        overrides);
}

inline ModelFiles tiny_model(const std::vector<std::string>& overrides = {}) {
  const std::string config = tiny_config(overrides);
  return {.origin = "tiny", .config = config, .weights = std::make_unique<PatternSource>(config)};
}

/// Reads a box into rows that are wider than it. The gaps between the rows must stay -1.
inline std::vector<float> values_of(TensorSource& source, const std::string& name, const Box& box,
                                    int64_t gap = 0) {
  std::vector<float> values(box.rows * (box.cols + gap), -1);
  source.read(name, box, {values.data(), DType::fp32, box.rows, box.cols, box.cols + gap});
  return values;
}

inline std::string content_of(const std::filesystem::path& path) {
  const File file(path);
  return hub::read_bytes(file, 0, file.size());
}

}  // namespace weft::testing
