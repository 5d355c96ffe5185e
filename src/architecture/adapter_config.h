#pragma once

#include <map>
#include <string>

#include "memory/named_tensor.h"

namespace weft {

/// The low-rank adapters (LoRA) of a model's matrices. See model/layers/adapter.h.
struct AdapterConfig {
  struct Matrix {
    int64_t inputs = 0;
    int64_t outputs = 0;
    std::string dropout_group;  ///< The modules with one name here share their dropout masks.
  };

  int64_t rank = 0;  ///< 0 if the model has no adapters.
  double alpha = 0;
  float dropout = 0;
  std::map<std::string, Matrix> modules;  ///< By the full name of the adapted module.

  float scale() const { return static_cast<float>(alpha / static_cast<double>(rank)); }

  /// The factors have PEFT's names and shapes, whichever way the adapted matrix is stored.
  static constexpr const char* a_suffix = ".lora_A.weight";
  static constexpr const char* b_suffix = ".lora_B.weight";
  static bool is_factor(const std::string& name) {
    return name.ends_with(a_suffix) || name.ends_with(b_suffix);
  }
  NamedTensor a_of(const std::string& module) const {
    return {module + a_suffix, {rank, modules.at(module).inputs}};
  }
  NamedTensor b_of(const std::string& module) const {
    return {module + b_suffix, {modules.at(module).outputs, rank}};
  }
};

}  // namespace weft
