// Prints the bandwidth in GB/s of each memory-bound kernel, next to that of a plain copy. A GPU
// runs in bf16, and a CPU in fp32 with fewer rows. WORD selects the output lines that contain it.
//
//   kernel_bandwidth [WORD [--deterministic]]
#include <fmt/core.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <random>

#include "benchmarks/kernels/timing.h"
#include "kernels/activation.h"
#include "kernels/cross_entropy.h"
#include "kernels/elementwise.h"
#include "kernels/embedding.h"
#include "kernels/fp8.h"
#include "kernels/norm.h"
#include "kernels/rotary.h"
#include "kernels/update.h"

namespace {

using namespace weft;
using Work = std::function<void(Stream&)>;

class Bench {
 public:
  const DType dtype = built_for_gpu() ? DType::bf16 : DType::fp32;

  Bench(std::string word, bool deterministic)
      : word_(std::move(word)), device_({.deterministic = deterministic}) {
    const int64_t bytes = int64_t{1} << (built_for_gpu() ? 30 : 27);
    device_.arena(Space::device).reserve(8 * bytes);
    const Tensor from = random(1, bytes / 4, DType::fp32);
    const Tensor to = random(1, bytes / 4, DType::fp32);
    copy_rate_ = rate(2 * bytes, [&](Stream& stream) { stream.transfer(from, to); });
    fmt::print("{}, {}: a copy moves {:.0f} GB/s\n", device_.name(), name_of(dtype), copy_rate_);
    clear();
  }

  Device& device() { return device_; }
  void clear() { buffers_.clear(); }
  static int64_t rows(int64_t on_gpu) { return built_for_gpu() ? on_gpu : on_gpu / 32; }

  Tensor random(int64_t rows, int64_t cols) { return random(rows, cols, dtype); }
  Tensor random(int64_t rows, int64_t cols, DType type) {
    Stream& stream = device_.compute();
    const Tensor out = buffers_.emplace_back(stream.allocate(type, rows, cols));
    const Buffer draws = stream.allocate(DType::fp32, rows, cols);
    kernels::fill_normal(stream, {.seed = buffers_.size(), .index_stride = cols}, draws);
    kernels::copy(stream, draws, out);
    return out;
  }

  Tensor ids(int64_t count, int vocabulary) {
    std::mt19937 bits(1);
    std::vector<int32_t> ids(count);
    for (int32_t& id : ids) id = static_cast<int32_t>(bits() % vocabulary);
    const Tensor out = buffers_.emplace_back(device_.compute().allocate(DType::i32, 1, count));
    device_.compute().transfer(Tensor::over(ids.data(), DType::i32, 1, count), out);
    device_.synchronize();
    return out;
  }

  bool wants(std::string_view name) const { return name.find(word_) != std::string::npos; }

  /// Measures and prints one kernel's bandwidth. Its traffic is the cost that it declares in a dry
  /// run plus `bytes`, which is for host work, whose cost a dry device's profile does not count.
  void report(std::string_view name, const Tensor& shape, const Work& work, int64_t bytes = 0) {
    const std::string line = fmt::format("{} {}x{}", name, shape.rows, shape.cols);
    if (!wants(line)) return;
    work(dry_.compute());
    for (const ProfileEntry& entry : dry_.profile().take()) bytes += entry.cost.bytes;
    const double measured = rate(bytes, work);
    fmt::print("{:<44}{:>7.0f} GB/s{:>5.0f}%{:>9.1f} us\n", line, measured,
               100 * measured / copy_rate_, 1e-3 * static_cast<double>(bytes) / measured);
  }

 private:
  /// Returns the median GB/s of five trials, after one warm-up trial.
  double rate(int64_t bytes, const Work& work) {
    const int repeats = built_for_gpu() ? 20 : 2;
    Stream& stream = device_.compute();
    const double seconds = seconds_of(
        stream, [&] { work(stream); }, repeats, /*warm_ups=*/1);
    return 1e-9 * static_cast<double>(bytes) / seconds;
  }

  std::string word_;
  Device device_;
  Device dry_{{.dry = true}};
  std::deque<Buffer> buffers_;
  double copy_rate_ = 0;
};

void norms(Bench& b, NormKind kind, int64_t rows, int64_t cols, int64_t size) {
  const bool layer = kind == NormKind::layer;
  const bool heads = size < cols;
  const auto vector = [&](bool wanted) {
    return wanted ? b.random(1, size, DType::fp32) : Tensor{};
  };
  const kernels::Norm norm{kind, 1e-5F, vector(true), vector(layer)};
  const Tensor x = b.random(rows, heads ? cols * 3 / 2 : cols).col_range(0, cols);
  const Tensor out = b.random(rows, cols);
  const Tensor statistics = b.random(rows * cols / size, 2, DType::fp32);
  const kernels::NormBackward backward{
      x,   statistics,   b.random(rows, cols), heads ? Tensor{} : b.random(rows, cols),
      out, vector(true), vector(layer),        vector(layer)};
  const std::string name = heads ? fmt::format("head {}", size) : layer ? "layer" : "rms";
  b.report(name + " norm_forward", x,
           [&](Stream& s) { kernels::norm_forward(s, norm, x, out, statistics); });
  b.report(name + " norm_backward", x,
           [&](Stream& s) { kernels::norm_backward(s, norm, backward); });
  b.clear();
}

void activations(Bench& b, const std::string& name, Activation kind, int64_t rows, int64_t cols) {
  const Tensor x = b.random(rows, kind.gated ? 2 * cols : cols);
  const Tensor out = b.random(rows, cols);
  const Tensor d_bias = kind.gated ? Tensor{} : b.random(1, cols, DType::fp32);
  b.report(name + " activation_forward", out,
           [&](Stream& s) { kernels::activation_forward(s, kind, x, out); });
  b.report(name + " activation_backward", out,
           [&](Stream& s) { kernels::activation_backward(s, kind, x, out, d_bias); });
  b.clear();
}

void casts(Bench& b, int64_t rows, int64_t hidden, int64_t width) {
  enum class Way { rows, columns, both };
  const auto cast = [&](std::string_view name, const kernels::Values& values, DType format,
                        Way way) {
    const Tensor shape = kernels::shape_of(values);
    Stream& stream = b.device().compute();
    const Buffer bytes = stream.allocate(format, 2, shape.size());
    kernels::ScaleGuess guess(stream);
    kernels::Factor out;
    if (way != Way::columns) out.rows = bytes.row_range(0, 1).reshaped(shape.rows, shape.cols);
    if (way != Way::rows) out.columns = bytes.row_range(1, 1).reshaped(shape.cols, shape.rows);
    out.scale = b.random(1, 1, DType::fp32);
    b.report(name, shape, [&](Stream& s) { kernels::cast_to_fp8(s, values, guess, out); });
  };
  const Tensor x = b.random(rows, hidden, DType::bf16);
  const Tensor expanded = b.random(rows, 2 * width, DType::bf16);
  const kernels::Normalized normalized{{NormKind::rms, 1e-5F, b.random(1, hidden, DType::fp32)},
                                       x,
                                       b.random(rows, 2, DType::fp32),
                                       b.random(1, 1, DType::fp32)};
  const Activation swiglu{ActivationKind::silu, true};
  cast("cast_to_fp8", x, DType::fp8_wide, Way::both);
  cast("transposing cast_to_fp8", x, DType::fp8, Way::columns);
  cast("norm_to_fp8", normalized, DType::fp8, Way::rows);
  cast("norm_to_fp8_transpose", normalized, DType::fp8, Way::columns);
  cast("rotate_to_fp8",
       kernels::RotaryGradient{b.random(512, 64, DType::fp32), b.ids(rows, 512),
                               b.random(rows, hidden * 3 / 2, DType::bf16), hidden * 5 / 4},
       DType::fp8_wide, Way::both);
  cast("activation_to_fp8", kernels::Activated{swiglu, expanded}, DType::fp8, Way::both);
  cast("activation_backward_to_fp8",
       kernels::ActivationGradient{swiglu, expanded, b.random(rows, width, DType::bf16)},
       DType::fp8_wide, Way::both);
  b.clear();
}

void loss(Bench& b, int64_t rows, int classes) {
  const kernels::Logits logits{b.random(rows, round_up(classes, 128)), 0, classes,
                               b.ids(rows, classes)};
  const Tensor losses = b.random(1, rows, DType::fp32);
  const Tensor summary = b.random(rows, kernels::logit_summary_size, DType::fp32);
  b.report("summarize_logits", logits.values,
           [&](Stream& s) { kernels::summarize_logits(s, logits, summary); });
  b.report("cross_entropy", logits.values, [&](Stream& s) {
    kernels::cross_entropy(s, logits, {{}, losses, 1});
  });
  kernels::summarize_logits(b.device().compute(), logits, summary);
  const kernels::CrossEntropy summarized{summary, losses, 1};
  b.report("summarized cross_entropy", logits.values,
           [&](Stream& s) { kernels::cross_entropy(s, logits, summarized); });
  b.clear();
}

void token_rows(Bench& b, int64_t rows, int64_t cols, int64_t head_size) {
  const Tensor x = b.random(rows, cols);
  const Tensor y = b.random(rows, cols);
  const Tensor qkv = b.random(rows, 3 * cols);
  const Tensor sums = b.random(1, 3 * cols, DType::fp32);
  const Tensor angles = b.random(1024, head_size, DType::fp32);
  const TokenRows places{.samples = b.ids(rows, 64), .positions = b.ids(rows, 1024)};
  for (const float rate : {0.0F, 0.1F}) {
    b.report(rate > 0 ? "dropout add_branch" : "add_branch", x, [&](Stream& s) {
      kernels::add_branch(s, {x, sums.col_range(0, cols), y, {.rate = rate}, places, x});
    });
  }
  b.report("add_column_sums", qkv, [&](Stream& s) { kernels::add_column_sums(s, qkv, sums); });
  const Tensor heads = qkv.col_range(0, 2 * cols);
  b.report("rotate", heads, [&](Stream& s) {
    kernels::rotate(s, kernels::Rotation::forward, angles, places.positions, heads);
  });

  const kernels::Lookup lookup{b.ids(rows, 65536)};
  const Tensor table = b.random(65536, cols);
  const Tensor d_table = b.random(65536, cols, DType::fp32);
  b.report("embed", x, [&](Stream& s) { kernels::embed(s, lookup, table, {}, x); });
  b.report("embed_backward", x,
           [&](Stream& s) { kernels::embed_backward(s, lookup, -1, y, d_table); });
  b.clear();
}

void parameters(Bench& b, int64_t size) {
  const auto state = [&] { return b.random(1, size, DType::fp32); };
  const kernels::UpdateTensors t{state(), state(), state(), state(),
                                 b.random(1, size, DType::bf16)};
  const Buffer total = b.device().compute().allocate(DType::fp64, 1, 1);
  b.report("add_sum_of_squares", t.master,
           [&](Stream& s) { kernels::add_sum_of_squares(s, t.master, total); });
  b.report("copy to bf16", t.master, [&](Stream& s) { kernels::copy(s, t.master, t.rounded); });
  b.report("add from bf16", t.master, [&](Stream& s) { kernels::add(s, t.rounded, t.master); });
  b.report("fill_normal", t.master, [&](Stream& s) { kernels::fill_normal(s, {}, t.master); });
  b.report("fill", t.master, [&](Stream& s) { kernels::fill(s, 1, t.second_moment); });
  const kernels::Update adamw{kernels::UpdateFormula::adamw, 1e-4, 0.9, 0.95, 1e-8, 0.1, 5};
  b.report("adamw update", t.master, [&](Stream& s) { kernels::update(s, adamw, t); });

  if (b.wants("adamw update_on_host")) {
    const Buffer host = b.device().arena(Space::host).allocate(DType::fp32, 4, size);
    std::fill_n(host.as<float>(), host.size(), 0.5F);
    const auto row = [&](int64_t index) { return host.row_range(index, 1); };
    const Work work = [&](Stream& s) {
      kernels::update_on_host(s.device(), adamw, {row(0), row(1), row(2), row(3)});
    };
    b.report(fmt::format("adamw update_on_host, {} threads", b.device().host_threads()), t.master,
             work, 7 * row(0).bytes());
  }
  b.clear();
}

void run(Bench& b) {
  const int64_t many = Bench::rows(65536);
  const int64_t some = Bench::rows(16384);
  norms(b, NormKind::layer, some, 768, 768);
  for (const int64_t cols : {768, 1600}) norms(b, NormKind::layer, many, cols, cols);
  for (const int64_t cols : {2048, 4096, 5120, 8192}) norms(b, NormKind::rms, some, cols, cols);
  for (const int64_t size : {64, 128}) norms(b, NormKind::rms, some, 4096, size);
  activations(b, "gelu", {ActivationKind::gelu_tanh}, many, 3072);
  activations(b, "gelu_erf", {ActivationKind::gelu_erf}, some, 4096);
  for (const int64_t cols : {5632, 14336}) {
    activations(b, "swiglu", {ActivationKind::silu, true}, some, cols);
  }
  casts(b, some, 2048, 8192);
  for (const int classes : {32000, 50257, 128256, 151936}) loss(b, Bench::rows(4096), classes);
  token_rows(b, many, 768, 64);
  if (built_for_gpu()) token_rows(b, some, 4096, 128);
  parameters(b, built_for_gpu() ? 1 << 27 : 1 << 25);
}

}  // namespace

int main(int argc, char** argv) {
  try {
    if (argc > 3 || (argc == 3 && std::strcmp(argv[2], "--deterministic") != 0)) {
      refuse("usage: kernel_bandwidth [WORD [--deterministic]]");
    }
    Bench bench(argc > 1 ? argv[1] : "", argc == 3);
    run(bench);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
