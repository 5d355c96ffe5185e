// What weft knows of NVIDIA's GPUs. A run and a plan ask the same questions, so any build has it.
#pragma once

#include <string_view>

#include "kernels/tensor.h"

namespace weft {

/// The data sheet's dense rate in FLOP/s, for a name such as the driver gives. 0 if it is unknown.
constexpr double peak_flops_of(std::string_view gpu, DType dtype) {
  struct Sheet {
    std::string_view model;
    double tflops_16_bit;
    double tflops_fp32;
  };
  // The first that is part of the name applies.
  constexpr Sheet sheets[] = {{"H100 PCIe", 756, 51}, {"H100 NVL", 835, 60}, {"H200 NVL", 835, 60},
                              {"H100", 989, 67},      {"H200", 989, 67},     {"A100", 312, 19.5},
                              {"GB200", 2500, 80},    {"B200", 2250, 75},    {"L40S", 362, 91.6}};
  for (const Sheet& sheet : sheets) {
    const size_t start = gpu.find(sheet.model);
    if (start == std::string_view::npos) continue;
    const std::string_view rest = gpu.substr(start + sheet.model.size());
    if (rest.find_first_of("0123456789") == 0) continue;  // An A1000 is no A100.
    return 1e12 * (dtype == DType::fp32 ? sheet.tflops_fp32 : sheet.tflops_16_bit);
  }
  return 0;
}

/// `capability` is CUDA's compute capability, as 89 for 8.9.
constexpr bool has_fp8(int capability) { return capability >= 89; }
/// The grouped GEMM and weft's own attention run on no other.
constexpr bool is_hopper(int capability) { return capability / 10 == 9; }

[[noreturn]] inline void refuse_fp8_on(std::string_view gpu, std::string_view cure) {
  refuse("train.precision = fp8 needs a GPU of compute capability 8.9 or more, which {} is not. {}",
         gpu, cure);
}

}  // namespace weft
