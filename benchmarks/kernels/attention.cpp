// Prints the time and the TFLOP/s of both passes of attention in bf16 on a GPU, for whole samples,
// packs, windows and full blocks. Backward counts as two forward passes.
//
//   attention_speed [--deterministic]
#include "kernels/attention.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <random>

#include "benchmarks/kernels/timing.h"

namespace {

using namespace weft;
using kernels::Attention;

/// Fills a pack with rows of log-normal lengths, or of equal lengths if `sigma` is 0.
std::vector<int32_t> segment_starts(int64_t capacity, double median, double sigma, double longest) {
  std::mt19937 bits(1);
  std::normal_distribution<double> normal;
  std::vector<int32_t> starts{0};
  while (starts.back() < capacity) {
    const double length = std::clamp(median * std::exp(sigma * normal(bits)), 1.0, longest);
    starts.push_back(narrow(std::min<int64_t>(starts.back() + std::llround(length), capacity)));
  }
  return starts;
}

void report(Device& device, std::string_view name, Attention attention,
            std::vector<int32_t> starts = {}) {
  Stream& stream = device.compute();
  Buffer on_device;
  if (!starts.empty()) {
    on_device = stream.allocate(DType::i32, 1, std::ssize(starts));
    stream.transfer(Tensor::over(starts.data(), DType::i32, 1, on_device.cols), on_device);
    attention.segment_starts = on_device;
    attention.host_segment_starts = starts;
    attention.longest_segment = 2048;
  }
  attention.scale = 1 / std::sqrt(static_cast<float>(attention.head_size));
  const int64_t rows = attention.samples * attention.length;
  const int64_t q_cols = attention.heads * attention.head_size;
  const int64_t kv_cols = attention.kv_heads * attention.head_size;
  const auto split = [&](const Tensor& fused) {
    return kernels::Qkv{fused.col_range(0, q_cols), fused.col_range(q_cols, kv_cols),
                        fused.col_range(q_cols + kv_cols, kv_cols)};
  };
  const Buffer qkv = random_rows(stream, rows, q_cols + 2 * kv_cols);
  const Buffer d_out = random_rows(stream, rows, q_cols);
  const Buffer out = stream.allocate(DType::bf16, rows, q_cols);
  const Buffer d_qkv = stream.allocate(DType::bf16, rows, qkv.cols);
  const Buffer log_sums =
      stream.allocate(DType::fp32, attention.samples * attention.heads, attention.length);
  const auto forward = [&](Stream& on) {
    kernels::attention_forward(on, attention, split(qkv), out, log_sums);
  };
  const auto backward = [&] {
    kernels::attention_backward(stream, attention, split(qkv), out, log_sums, d_out, split(d_qkv));
  };

  Device dry({.dry = true});
  forward(dry.compute());
  const double teraflops = 1e-12 * static_cast<double>(dry.profile().take().front().cost.flops);
  const double forward_seconds = seconds_of(stream, [&] { forward(stream); });
  const double backward_seconds = seconds_of(stream, backward);
  fmt::print("{:<36}{:>8.0f} us{:>5.0f}{:>8.0f} us{:>5.0f}\n", name, 1e6 * forward_seconds,
             teraflops / forward_seconds, 1e6 * backward_seconds, 2 * teraflops / backward_seconds);
}

void run(Device& device) {
  device.arena(Space::device).reserve(int64_t{16} << 30);
  const Attention small{1, 16384, 32, 8, 64};
  report(device, "heads of 64, 8 x 2,048", {8, 2048, 32, 8, 64});
  report(device, "  64 x 1,024, 12 / 12 heads", {64, 1024, 12, 12, 64});
  report(device, "  8 x 2,048 as a pack", small, segment_starts(small.length, 2048, 0, 2048));
  report(device, "  rows of median 250", small, segment_starts(small.length, 250, 0.8, 2048));
  report(device, "  those in padded batches", {1, 16376, 32, 8, 64},
         segment_starts(16376, 250, 0.8, 2048));
  const Attention large{1, 8192, 32, 8, 128};
  report(device, "heads of 128, 1 x 8,192", large);
  report(device, "  as a pack", large, {0, 8192});
  report(device, "  rows of median 250", large, segment_starts(large.length, 250, 0.8, 2048));
  report(device, "  full block", {1, 8192, 32, 8, 128, 1, /*causal=*/false});
  report(device, "  window of 1,024", {1, 8192, 32, 8, 128, 1, /*causal=*/true, /*window=*/1024});
  report(device, "  1 x 4,096", {1, 4096, 32, 8, 128});
  report(device, "  2 x 4,096, 16 / 4 heads", {2, 4096, 16, 4, 128});
  report(device, "  4 x 4,096, 16 / 16 heads", {4, 4096, 16, 16, 128});
  report(device, "  two KV heads", {1, 8192, 16, 2, 128});
  report(device, "  one KV head", {1, 8192, 8, 1, 128});
  report(device, "  one KV head, as a pack", {1, 8192, 8, 1, 128}, {0, 8192});
  for (const int64_t length : {20480, 20472}) {
    report(device,
           length % 128 == 0 ? "BERT with dropout, rows of median 60" : "  in padded batches",
           {1, length, 12, 12, 64, 1, /*causal=*/false, 0, {.rate = 0.1F}},
           segment_starts(length, 60, 0.8, 512));
  }
}

}  // namespace

int main(int argc, char** argv) {
  try {
    if (argc > 2 || (argc == 2 && std::string_view(argv[1]) != "--deterministic"))
      refuse("usage: attention_speed [--deterministic]");
    if (!built_for_gpu()) refuse("attention_speed needs a CUDA build");
    Device device({.deterministic = argc == 2});
    run(device);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
