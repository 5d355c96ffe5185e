// Data-sheet facts about NVIDIA GPUs. They are in every build, because `weft plan` needs the same
// answers as a real run.
#pragma once

#include <string_view>

#include "kernels/tensor.h"

namespace weft {

/// Returns the data sheet's dense FLOP/s for a GPU name as the driver reports it, or 0 if the GPU
/// is unknown.
constexpr double peak_flops_of(std::string_view gpu, DType dtype) {
  struct Sheet {
    std::string_view model;
    double tflops_16_bit;
    double tflops_fp32;
  };
  // The first entry whose model occurs in the name applies, so specific models come first.
  constexpr Sheet sheets[] = {{"H100 PCIe", 756, 51}, {"H100 NVL", 835, 60}, {"H200 NVL", 835, 60},
                              {"H100", 989, 67},      {"H200", 989, 67},     {"A100", 312, 19.5},
                              {"GB200", 2500, 80},    {"B200", 2250, 75},    {"L40S", 362, 91.6}};
  for (const Sheet& sheet : sheets) {
    const size_t start = gpu.find(sheet.model);
    if (start == std::string_view::npos) continue;
    const std::string_view rest = gpu.substr(start + sheet.model.size());
    if (rest.find_first_of("0123456789") == 0) continue;  // Do not match A1000 as A100.
    return 1e12 * (dtype == DType::fp32 ? sheet.tflops_fp32 : sheet.tflops_16_bit);
  }
  return 0;
}

/// `capability` is the CUDA compute capability times 10, such as 89 for 8.9.
constexpr bool has_fp8(int capability) { return capability >= 89; }
/// CUTLASS's grouped GEMM and the kernels in cuda/hopper run only on Hopper.
constexpr bool is_hopper(int capability) { return capability / 10 == 9; }

[[noreturn]] inline void refuse_fp8_on(std::string_view gpu, std::string_view cure) {
  refuse("train.precision = fp8 needs a GPU of compute capability 8.9 or more, which {} is not. {}",
         gpu, cure);
}

}  // namespace weft
