#include "kernels/runtime/grouped_kernels.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <string_view>

#include "kernels/cuda/mma/grouped.h"
#include "kernels/elementwise.h"
#include "kernels/gpu_sheets.h"
#include "kernels/runtime/own_gemm.h"
#include "kernels/runtime/state.h"

namespace weft::kernels {
namespace {

using grouped::Format;
using grouped::Product;

GroupedKernel preferred_kernel(Device& device) {
  std::optional<GroupedKernel>& kernel = device.state().grouped.kernel;
  if (kernel) return *kernel;
  constexpr std::array<std::string_view, 4> names{"fastest", "cutlass", "wgmma", "mma"};
  const char* setting = std::getenv("WEFT_GROUPED_KERNEL");
  const auto* name = setting == nullptr || *setting == '\0'
                         ? names.begin()
                         : std::ranges::find(names, std::string_view(setting));
  if (name == names.end()) {
    refuse("WEFT_GROUPED_KERNEL must be fastest, cutlass, wgmma or mma. Correct or unset it");
  }
  return kernel.emplace(static_cast<GroupedKernel>(name - names.begin()));
}

Format format_of(DType dtype) {
  if (dtype == DType::bf16) return Format::bf16;
  return dtype == DType::fp16 ? Format::fp16 : Format::fp8;
}

/// The kernels that this build, this GPU and the preference leave for one type.
struct Available {
  bool cutlass = false;
  bool wgmma = false;
  bool mma = false;

  Available(Device& device, DType dtype) {
    const GroupedKernel preferred = preferred_kernel(device);
    if (dtype == DType::fp32) return;
    const bool hopper =
        is_hopper(device.state().backend->capability()) && preferred != GroupedKernel::mma;
    cutlass = hopper && format_of(dtype) == Format::fp8 && WEFT_HAS_CUTLASS;
    wgmma = hopper && WEFT_HAS_CUDA;
    if constexpr (WEFT_HAS_CUDA) mma = mma::supports(format_of(dtype));
  }
};

bool suits_a_kernel(const GroupedCall& call) {
  const auto suits = [](const Tensor& matrix) {
    return matrix.cols > 0 && matrix.cols % 8 == 0 && on_16_bytes(matrix);
  };
  return suits(call.a) && suits(call.b) && suits(call.d);
}

grouped::Operand operand_of(const Tensor& matrix, const Tensor& scale = {}) {
  return {matrix.data, matrix.stride, scale.as<float>()};
}

template <Product product>
const char* launch_cutlass([[maybe_unused]] const grouped::Problem& problem) {
  if constexpr (WEFT_HAS_CUTLASS) return grouped::launch<product>(problem);
  return "this build lacks it";
}

int blocks_for(Device& device, int64_t flops) {
  Device::State& state = device.state();
  return state.sharing.blocks_for(flops, state.backend->multiprocessors());
}

hopper::RowProduct row_product(const GroupedCall& call) {
  return {call.a, call.b, call.product == Product::forward, call.offsets, {}, call.d, call.pass};
}

void run_in_16_bits(Stream& stream, std::span<const GroupedCall> calls, bool overwrites) {
  int64_t flops = 0;
  std::vector<hopper::SortedTerm> terms;
  for (const GroupedCall& call : calls) {
    flops += call.flops();
    terms.push_back({call.offsets, call.a, call.b});
  }
  const int blocks = blocks_for(stream.device(), flops);
  const GroupedCall& call = calls.front();
  if (call.accumulates()) return run_own_gemm(stream, terms, call.d, overwrites, blocks);
  run_own_gemm(stream, row_product(call), blocks);
}

void run_cutlass(Stream& stream, const GroupedCall& call, const Tensor& scratch) {
  Device::State& state = stream.device().state();
  const int blocks = blocks_for(stream.device(), call.flops() / 2);
  const grouped::Problem problem{.offsets = call.offsets.as<int32_t>(),
                                 .experts = narrow(call.experts()),
                                 .out = narrow(call.out()),
                                 .in = narrow(call.in()),
                                 .a = operand_of(call.a, call.a_scale),
                                 .b = operand_of(call.b, call.b_scale),
                                 .d = operand_of(call.d),
                                 .spacing = expert_spacing,
                                 .scratch = scratch.data,
                                 .blocks = std::min(blocks, grouped::most_blocks) / 2 * 2,
                                 .gpu = state.backend->gpu_number(),
                                 .stream = stream.native()};
  const auto launch = call.accumulates()                 ? launch_cutlass<Product::weight_gradient>
                      : call.product == Product::forward ? launch_cutlass<Product::forward>
                                                         : launch_cutlass<Product::input_gradient>;
  if (const char* fault = launch(problem)) {
    fail("CUTLASS could not multiply the experts' rows: {}", fault);
  }
}

void run_own(Stream& stream, std::span<const GroupedCall> calls, bool overwrites,
             [[maybe_unused]] bool wgmma) {
  const auto term_of = [](const GroupedCall& call) {
    return mma::Term{call.offsets.as<int32_t>(), operand_of(call.a, call.a_scale),
                     operand_of(call.b, call.b_scale)};
  };
  const GroupedCall& call = calls.front();
  [[maybe_unused]] const mma::Problem problem{
      .product = call.product,
      .format = format_of(call.a.dtype),
      .experts = narrow(call.experts()),
      .out = narrow(call.out()),
      .in = narrow(call.in()),
      .rows = narrow(call.rows()),
      .first = term_of(call),
      .second = calls.size() > 1 ? term_of(calls[1]) : mma::Term{},
      .d = operand_of(call.d),
      .overwrites = overwrites,
      .spacing = expert_spacing,
      .stream = stream.native()};
  if constexpr (WEFT_HAS_CUDA) {
    if (const char* fault = wgmma ? mma::multiply_on_hopper(problem) : mma::multiply(problem)) {
      fail("CUDA could not multiply the experts' rows: {}", fault);
    }
  }
}

/// Calls whose numbers of rows have one order of magnitude share a tuner.
Tuner& tuner_for(Device& device, std::span<const GroupedCall> calls, bool overwrites) {
  const GroupedCall& call = calls.front();
  const auto magnitude = std::bit_width(static_cast<uint64_t>(call.rows() * 2 / 3));
  const std::array<int64_t, 6> key{
      call.experts(),    call.out(), call.in(), std::ssize(calls), static_cast<int64_t>(magnitude),
      overwrites ? 1 : 0};
  return device.state().grouped.tuners.try_emplace(key, 2).first->second;
}

}  // namespace

bool fuses_pass(Device& device, const GroupedCall& call) {
  return suits_own_gemm(device, row_product(call)) &&
         (device.dry() || Available(device, call.a.dtype).wgmma);
}

bool launch_grouped(Stream& stream, std::span<const GroupedCall> calls, const Tensor& scratch,
                    bool overwrites) {
  Device& device = stream.device();
  const Available available(device, calls.front().a.dtype);
  if (!std::ranges::all_of(calls, suits_a_kernel)) return false;
  if (available.wgmma && !calls.front().fp8()) {
    run_in_16_bits(stream, calls, overwrites);
    return true;
  }
  const bool wgmma = available.wgmma && calls.front().accumulates();
  if (!available.cutlass && !wgmma && !available.mma) return false;

  const auto run = [&](bool is_own) {
    if (is_own) return run_own(stream, calls, overwrites, wgmma);
    if (overwrites) fill(stream, 0, calls.front().d);
    for (const GroupedCall& call : calls) run_cutlass(stream, call, scratch);
  };
  const GroupedKernel preferred = preferred_kernel(device);
  if (available.cutlass && wgmma && preferred == GroupedKernel::fastest &&
      !device.options().deterministic) {
    tuner_for(device, calls, overwrites).run(*device.state().backend, [&](int choice) {
      run(choice == 1);
    });
  } else {
    run(!available.cutlass || (wgmma && preferred == GroupedKernel::wgmma));
  }
  return true;
}

void prefer_grouped_kernel(Device& device, GroupedKernel kernel) {
  device.state().grouped.kernel = kernel;
}

std::string slow_grouped_path(Device& device, DType dtype, int64_t hidden) {
  if (!device.options().gpu || device.dry()) return {};
  const Available available(device, dtype);
  const std::string looped = "the experts are multiplied one by one. The grouped GEMM needs ";
  if (dtype == DType::fp32) return looped + "a precision of at most 16 bits";
  if (hidden % 8 != 0) return looped + "a hidden size that is a multiple of 8";
  if (available.cutlass || (available.wgmma && format_of(dtype) != Format::fp8)) return {};
  if (!available.mma) {
    return looped + "a GPU from Ampere on, named in CMAKE_CUDA_ARCHITECTURES" +
           (format_of(dtype) == Format::fp8 ? ", and CUDA 12.4" : "");
  }
  const int capability = device.state().backend->capability();
  if (capability < 90) return {};
  const std::string older = "the experts use mma.sync, which reaches only part of this GPU's rate";
  if (preferred_kernel(device) == GroupedKernel::mma) return older + ". Unset WEFT_GROUPED_KERNEL";
  return is_hopper(capability) ? older + ". Build weft with CUTLASS" : older;
}

}  // namespace weft::kernels
