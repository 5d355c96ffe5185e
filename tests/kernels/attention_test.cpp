#include "kernels/attention.h"

#include <algorithm>
#include <cmath>

#include "kernels/hopper_attention.h"
#include "kernels/runtime/blocked_attention.h"
#include "kernels/runtime/segment_batches.h"
#include "kernels/warnings.h"
#include "tests/kernels/support.h"

using namespace weft;
using namespace weft::testing;
using kernels::Attention;

namespace {

/// Q, K and V side by side, as one projection leaves them.
struct Problem {
  Problem(const Attention& shape, DType dtype, std::vector<double> lengths = {})
      : attention(shape),
        dtype(dtype),
        lengths(std::move(lengths)),
        qkv(random_matrix(dtype, shape.samples * shape.length, v_col(shape.heads), 1, 2)),
        d_out(random_matrix(dtype, qkv.rows, out_col(shape.heads), 2)) {
    attention.scale = 1 / std::sqrt(static_cast<float>(shape.head_size));
  }

  // The first column that a query head uses.
  int64_t q_col(int64_t head) const { return head * attention.head_size; }
  int64_t k_col(int64_t head) const {
    return q_col(attention.heads + head / (attention.heads / attention.kv_heads));
  }
  int64_t v_col(int64_t head) const {
    return k_col(attention.heads) + out_col(head / (attention.heads / attention.kv_heads));
  }
  int64_t out_col(int64_t head) const { return head * attention.value_size(); }

  bool sees(int64_t sample, int64_t query, int64_t key) const {
    query += attention.query_offset;
    key += attention.key_offset;
    if (!lengths.empty() && std::max(query, key) >= std::llround(lengths[sample])) return false;
    if (!starts.empty()) {
      const auto end = std::ranges::upper_bound(starts, static_cast<double>(query));
      if (end == starts.end() || end != std::ranges::upper_bound(starts, static_cast<double>(key)))
        return false;
    }
    return (!attention.causal || key <= query) &&
           (attention.window == 0 || key > query - attention.window);
  }

  Attention attention;
  DType dtype;
  std::vector<double> lengths;
  std::vector<double> starts;
  std::vector<double> numbers;
  HostMatrix qkv;
  HostMatrix d_out;
};

struct Result {
  HostMatrix out;
  HostMatrix d_qkv;
  HostMatrix log_sums{0, 0};
};

/// What dropout multiplies a probability by, given the query's row, its head and the key.
using Mask = std::function<double(int64_t row, int64_t head, int64_t key)>;

void attend_plainly(const Problem& problem, const Mask& mask, int64_t row, int64_t head,
                    Result& result) {
  const Attention& attention = problem.attention;
  const HostMatrix& x = problem.qkv;
  const int64_t first = row - row % attention.length;
  const int64_t q = problem.q_col(head);
  const int64_t k = problem.k_col(head);
  const int64_t v = problem.v_col(head);
  const int64_t out = problem.out_col(head);
  struct Term {
    int64_t row;
    double weight;
    double factor;
    double d_probability;
  };
  std::vector<Term> terms;
  double total = 0;
  double weighted = 0;
  for (int64_t key = 0; key < attention.length; ++key) {
    if (!problem.sees(row / attention.length, row - first, key)) continue;
    double score = 0;
    double d_dropped = 0;
    for (int64_t i = 0; i < attention.head_size; ++i) {
      score += x(row, q + i) * x(first + key, k + i);
    }
    for (int64_t i = 0; i < attention.value_size(); ++i) {
      d_dropped += problem.d_out(row, out + i) * x(first + key, v + i);
    }
    const double factor = mask ? mask(row, head, key) : 1;
    terms.push_back({first + key, std::exp(attention.scale * score), factor, factor * d_dropped});
    total += terms.back().weight;
    weighted += terms.back().weight * terms.back().d_probability;
  }
  for (const Term& term : terms) {
    const double probability = term.weight / total;
    const double d_score = attention.scale * probability * (term.d_probability - weighted / total);
    for (int64_t i = 0; i < attention.head_size; ++i) {
      result.d_qkv(row, q + i) += d_score * x(term.row, k + i);
      result.d_qkv(term.row, k + i) += d_score * x(row, q + i);
    }
    for (int64_t i = 0; i < attention.value_size(); ++i) {
      result.out(row, out + i) += probability * term.factor * x(term.row, v + i);
      result.d_qkv(term.row, v + i) += probability * term.factor * problem.d_out(row, out + i);
    }
  }
}

Result reference(const Problem& problem, const Mask& mask) {
  Result result{{problem.d_out.rows, problem.d_out.cols}, {problem.qkv.rows, problem.qkv.cols}};
  for (int64_t row = 0; row < problem.qkv.rows; ++row) {
    for (int64_t head = 0; head < problem.attention.heads; ++head) {
      attend_plainly(problem, mask, row, head, result);
    }
  }
  return result;
}

Result run(const Problem& problem, Spacing spacing = Spacing::dense) {
  Attention attention = problem.attention;
  HostMatrix counts(1, attention.samples);
  std::ranges::copy(problem.lengths, counts.values.begin());
  const DeviceMatrix lengths(DType::i32, counts);
  if (!problem.lengths.empty()) attention.lengths = lengths;
  HostMatrix boundaries(1, std::max<int64_t>(std::ssize(problem.starts), 1));
  std::ranges::copy(problem.starts, boundaries.values.begin());
  const DeviceMatrix starts(DType::i32, boundaries);
  const std::vector<int32_t> host_starts(problem.starts.begin(), problem.starts.end());
  if (!problem.starts.empty()) attention.segment_starts = starts;
  attention.host_segment_starts = host_starts;
  HostMatrix samples(1, std::max<int64_t>(std::ssize(problem.numbers), 1));
  std::ranges::copy(problem.numbers, samples.values.begin());
  const DeviceMatrix numbers(DType::i32, samples);
  if (!problem.numbers.empty()) attention.segment_numbers = numbers;
  const auto split = [&](const Tensor& fused) {
    const int64_t kv_cols = problem.q_col(attention.kv_heads);
    return kernels::Qkv{fused.col_range(0, problem.k_col(0)),
                        fused.col_range(problem.k_col(0), kv_cols),
                        fused.col_range(problem.v_col(0), problem.out_col(attention.kv_heads))};
  };
  const DeviceMatrix qkv(problem.dtype, problem.qkv, spacing);
  const DeviceMatrix d_out(problem.dtype, problem.d_out, spacing);
  const DeviceMatrix out(problem.dtype, d_out.rows, d_out.cols, spacing);
  const DeviceMatrix d_qkv(problem.dtype, qkv.rows, qkv.cols, spacing);
  const DeviceMatrix log_sums(DType::fp32, attention.samples * attention.heads, attention.length);
  kernels::attention_forward(stream(), attention, split(qkv), out, log_sums);
  kernels::attention_backward(stream(), attention, split(qkv), out, log_sums, d_out, split(d_qkv));
  return {out.download(), d_qkv.download(), log_sums.download()};
}

void check_attention(const Problem& problem, Spacing spacing, const Mask& mask = {}) {
  const Attention& a = problem.attention;
  CAPTURE(problem.dtype, spacing, a.length, a.heads, a.kv_heads, a.head_size, a.causal, a.window);
  const Result actual = run(problem, spacing);
  const Result expected = reference(problem, mask);
  // cuDNN also rounds the probabilities, the output, the scores' gradient and each head's share of
  // a key's gradient.
  CHECK(worst_error(actual.out, expected.out) <= 2 * tolerance(problem.dtype));
  CHECK(worst_error(actual.d_qkv, expected.d_qkv) <= 4 * tolerance(problem.dtype));
}

/// Reads the mask from outside: with equal scores and V = I, the output is the mask over the
/// length. The head size is the length.
HostMatrix revealed_mask(Attention attention, DType dtype) {
  Problem problem(attention, dtype);
  problem.qkv = matrix_of(problem.qkv.rows, problem.qkv.cols, [&](int64_t row, int64_t col) {
    return col >= problem.v_col(0) && col % attention.length == row % attention.length;
  });
  HostMatrix mask = run(problem).out;
  for (double& value : mask.values) value = value > 0 ? 1 / (1.0 - attention.dropout.rate) : 0;
  return mask;
}

constexpr Dropout dropout{.rate = 0.25F, .seed = 5, .step = 7, .site = 3};

}  // namespace

TEST_CASE("attention matches double precision at odd sizes", "[attention]") {
  const DType dtype = GENERATE(DType::fp32, DType::bf16, DType::fp16);
  const Spacing spacing = GENERATE(Spacing::dense, Spacing::misaligned);
  const Attention shape = GENERATE(
      Attention{.samples = 3, .length = 1, .heads = 2, .kv_heads = 1, .head_size = 8},
      Attention{.samples = 2, .length = 37, .heads = 6, .kv_heads = 2, .head_size = 5},
      Attention{.samples = 1, .length = 301, .heads = 4, .kv_heads = 2, .head_size = 4},
      Attention{
          .samples = 2, .length = 301, .heads = 1, .kv_heads = 1, .head_size = 3, .window = 19},
      Attention{.samples = 1, .length = 9, .heads = 2, .kv_heads = 2, .head_size = 4, .window = 1},
      Attention{1, 261, 2, 2, 7, 1, /*causal=*/false},
      Attention{1, 270, 1, 1, 2, 1, /*causal=*/false, /*window=*/6});
  check_attention({shape, dtype}, spacing);
}

TEST_CASE("attention matches double precision at cuDNN's sizes", "[attention]") {
  check_attention({{2, 192, 2, 2, 64}, DType::bf16}, Spacing::dense);
  check_attention({{1, 200, 4, 2, 128}, DType::bf16}, Spacing::strided);
  check_attention({{2, 300, 4, 1, 16, 1, /*causal=*/true, /*window=*/70}, DType::fp16},
                  Spacing::dense);
  check_attention({{3, 17, 2, 1, 8}, DType::bf16}, Spacing::dense);
  check_attention({{1, 140, 2, 1, 256}, DType::bf16}, Spacing::strided);
}

TEST_CASE("attention matches double precision at the sizes of the kernels for Hopper",
          "[attention]") {
  check_attention({{1, 128, 1, 1, 64}, DType::bf16}, Spacing::dense);
  check_attention({{2, 256, 2, 1, 64, 1, /*causal=*/true, /*window=*/256}, DType::fp16},
                  Spacing::strided);
  if (!built_for_gpu()) return;
  for (const int64_t head_size : {64, 128}) {
    check_attention({{1, 640, 5, 1, head_size}, DType::fp16}, Spacing::dense);
    check_attention({{1, 2048, 2, 1, head_size}, DType::bf16}, Spacing::dense);
    // More than two jobs for each multiprocessor, and so two sections of them.
    check_attention({{47, 256, 3, 3, head_size}, DType::bf16}, Spacing::strided);
  }
}

TEST_CASE("attention matches double precision when Hopper's backward pass splits its jobs",
          "[attention]") {
  if (!built_for_gpu()) return;
  for (const int64_t head_size : {64, 128}) {
    // One KV head, as on a tensor-parallel rank. The last keys have fewer turns than splits.
    check_attention({{1, 1024, 8, 1, head_size}, DType::bf16}, Spacing::dense);
    // Several samples and KV heads, whose number of query heads the splits do not divide.
    check_attention({{2, 384, 14, 2, head_size}, DType::fp16}, Spacing::strided);
    // Without shared KV heads, the workspace must be larger than cuDNN's.
    check_attention({{1, 1536, 2, 2, head_size}, DType::bf16}, Spacing::strided);
  }
}

TEST_CASE("padding is not seen, and gets zeros", "[attention]") {
  const DType dtype = GENERATE(DType::fp32, DType::bf16);
  const bool causal = GENERATE(false, true);
  check_attention({{4, 140, 2, 1, 16, 1, causal}, dtype, {140, 1, 0, 67}}, Spacing::dense);
}

TEST_CASE("values may have a head size of their own", "[attention]") {
  const DType dtype = GENERATE(DType::fp32, DType::bf16);
  const auto [head_size, value_size] =
      GENERATE(std::pair{5, 3}, std::pair{8, 24}, std::pair{192, 128});
  Attention shape{2, 70, 4, 2, head_size};
  shape.value_head_size = value_size;
  check_attention({shape, dtype}, Spacing::dense);
}

TEST_CASE("queries and keys may be different blocks of a sample", "[attention]") {
  constexpr int64_t length = 75;
  Attention shape{
      2, length, 2, 1, 4, 1, /*causal=*/GENERATE(false, true), /*window=*/GENERATE(0, 30)};
  shape.query_offset = GENERATE(0, 13, 150);
  shape.key_offset = GENERATE(0, 75);
  CAPTURE(shape.query_offset, shape.key_offset);
  const Problem problem(shape, DType::fp32, {1000, 100});
  check_attention(problem, Spacing::dense);

  const HostMatrix log_sums = run(problem).log_sums;
  for (int64_t query = 0; query < length; ++query) {
    bool sees_any = false;
    for (int64_t key = 0; key < length; ++key) sees_any = sees_any || problem.sees(0, query, key);
    CHECK((log_sums(0, query) == -HUGE_VAL) == !sees_any);
  }
}

TEST_CASE("a pack's segments attend only to themselves, with their own dropout", "[attention]") {
  constexpr int64_t longest = 70;
  const HostMatrix alone =
      revealed_mask({5, longest, 2, 1, longest, 1, /*causal=*/false, 0, dropout}, DType::fp32);
  Problem problem(
      {1, 140, 2, 1, 8, 1, /*causal=*/GENERATE(false, true), /*window=*/GENERATE(0, 9), dropout},
      DType::fp32);
  problem.starts = {0, 19, 20, 20, 90, 131, 131, 131};
  check_attention(problem, Spacing::dense, [&](int64_t row, int64_t head, int64_t key) {
    const auto start = std::ranges::upper_bound(problem.starts, static_cast<double>(row)) - 1;
    const int64_t first = std::llround(*start);
    return alone((start - problem.starts.begin()) * longest + row - first,
                 head * longest + key - first);
  });
}

TEST_CASE("queries and keys may be different blocks of a pack", "[attention]") {
  Attention shape{1, 75, 2, 1, 4, 1, /*causal=*/GENERATE(false, true), /*window=*/GENERATE(0, 30)};
  shape.query_offset = GENERATE(0, 75, 150);
  shape.key_offset = GENERATE(0, 75, 150);
  CAPTURE(shape.query_offset, shape.key_offset);
  Problem problem(shape, DType::fp32);
  problem.starts = {0, 19, 110, 111, 190, 190};
  check_attention(problem, Spacing::dense);
}

TEST_CASE("packs match double precision at the sizes of the fused kernels", "[attention]") {
  // Hopper's own kernels take the first two, and cuDNN takes the others in padded batches.
  const auto [length, head_size] =
      GENERATE(std::pair{384, 64}, std::pair{384, 128}, std::pair{384, 16}, std::pair{370, 64});
  const auto [causal, window] =
      GENERATE(std::pair{true, 0}, std::pair{false, 0}, std::pair{true, 70});
  if (!built_for_gpu() && head_size > 16) return;
  Problem problem({1, length, 4, 2, head_size, 1, causal, window}, DType::bf16);
  for (const std::vector<double>& starts :
       {std::vector<double>{0, 19, 20, 20, 64, 301, 330, 330}, {0, 370}, {0, 3, 128}, {0, 0}}) {
    CAPTURE(starts);
    problem.starts = starts;
    check_attention(problem, Spacing::strided);
  }
}

TEST_CASE("a pack with more jobs than a GPU runs at once repeats its bits", "[attention]") {
  if (!built_for_gpu()) return;
  const int64_t head_size = GENERATE(64, 128, 32);
  Problem problem({1, 3072, 12, 6, head_size, 1, /*causal=*/GENERATE(false, true)}, DType::fp16);
  problem.attention.longest_segment = 700;
  problem.starts = {0, 700};
  for (int length = 1; problem.starts.back() + length < 3000; length = length * 7 % 331)
    problem.starts.push_back(problem.starts.back() + length);
  check_attention(problem, Spacing::dense);
  if (device().options().deterministic) CHECK(run(problem).d_qkv == run(problem).d_qkv);
}

TEST_CASE("windows and blocks of a sample match double precision on the kernels for Hopper",
          "[attention]") {
  if (!built_for_gpu()) return;
  Attention shape{1,
                  512,
                  3,
                  1,
                  GENERATE(64, 128),
                  1,
                  /*causal=*/GENERATE(false, true),
                  /*window=*/GENERATE(0, 1, 300)};
  std::tie(shape.query_offset, shape.key_offset) =
      GENERATE(std::pair{0, 0}, std::pair{512, 0}, std::pair{100, 411});
  CAPTURE(shape.query_offset, shape.key_offset);
  Problem pack(shape, DType::bf16);
  pack.starts = {0, 130, 700, 701, 900};
  check_attention(pack, Spacing::dense);
  shape.samples = 2;
  check_attention({shape, DType::bf16}, Spacing::strided);
}

TEST_CASE("both passes drop the same probabilities of a 16-bit pack", "[attention]") {
  const int64_t head_size = GENERATE(64, 128);
  Problem problem({1, 384, 4, 2, head_size, 1, /*causal=*/false, 0, dropout}, DType::bf16);
  problem.starts = {0, 50, 114, 115, 170, 234, 290, 350};
  // No segment is longer than a head, so with equal scores and V = I the output shows the mask.
  Problem probe = problem;
  probe.qkv = matrix_of(probe.qkv.rows, probe.qkv.cols, [&](int64_t row, int64_t col) {
    return col >= probe.v_col(0) && col % head_size == row % head_size;
  });
  const HostMatrix shown = run(probe).out;
  double kept = 0;
  double pairs = 0;
  check_attention(problem, Spacing::dense, [&](int64_t row, int64_t head, int64_t key) {
    const bool keeps = shown(row, head * head_size + key % head_size) > 0;
    kept += keeps ? 1 : 0;
    ++pairs;
    return keeps ? 1 / (1.0 - dropout.rate) : 0;
  });
  CHECK(1 - kept / pairs == Approx(dropout.rate).margin(0.01));
}

TEST_CASE("a pack's dropout differs between samples, steps and ranks' heads", "[attention]") {
  const int64_t head_size = GENERATE(64, 128);
  Problem problem({1, 128, 2, 2, head_size, 1, /*causal=*/false, 0, dropout}, DType::bf16);
  problem.starts = {0, 64, 128};
  problem.numbers = {3, 8};
  const HostMatrix first = run(problem).out;
  CHECK(run(problem).out == first);
  const int change = GENERATE(0, 1, 2);
  CAPTURE(head_size, change);
  if (change == 0) problem.numbers = {4, 9};
  if (change == 1) ++problem.attention.dropout.step;
  if (change == 2) problem.attention.first_head = 2;
  CHECK_FALSE(run(problem).out == first);
}

TEST_CASE("the planned workspace holds every batch of a pack's segments", "[attention]") {
  Device dry({.dry = true, .gpu = true});
  std::vector<int32_t> starts{0, 1000, 1000};
  for (int length = 1; starts.back() + length < 40000; length = length * 7 % 331)
    starts.push_back(starts.back() + length);
  const Buffer rows = dry.compute().allocate(DType::bf16, 40000, 96);
  const Buffer on_device = dry.compute().allocate(DType::i32, 1, std::ssize(starts));
  kernels::AttentionCall pack{.attention = {1, rows.rows, 1, 1, rows.cols},
                              .in = {rows, rows, rows},
                              .out = rows,
                              .d_out = rows,
                              .d_in = {rows, rows, rows}};
  pack.attention.segment_starts = on_device;
  pack.attention.host_segment_starts = starts;
  pack.attention.longest_segment = 1000;
  const bool deterministic = GENERATE(false, true);
  std::vector<int> copies(starts.size() - 1);
  for (const kernels::SegmentBatch& batch : kernels::segment_batches(pack, rows.data)) {
    CHECK(batch.bytes + kernels::gpu_workspace_bytes(batch.padded, deterministic) <=
          kernels::gpu_workspace_bytes(pack, deterministic));
    CHECK(std::ssize(batch.segments) <= batch.padded.attention.samples);
    for (const int32_t segment : batch.segments) {
      CHECK(starts[segment + 1] - starts[segment] <= batch.padded.attention.length);
      ++copies[segment];
    }
  }
  CHECK(copies[1] == 0);
  CHECK(std::ranges::count(copies, 1) == std::ssize(copies) - 1);
}

TEST_CASE("both passes of attention drop the same probabilities", "[attention]") {
  const DType dtype = GENERATE(DType::fp32, DType::bf16);
  constexpr int64_t length = 128;
  const Attention shape{2, length, 2, 1, length, 1, /*causal=*/false, 0, dropout};
  const HostMatrix mask = revealed_mask(shape, dtype);
  const auto dropped = static_cast<double>(std::ranges::count(mask.values, 0.0));
  CHECK(dropped / static_cast<double>(mask.values.size()) == Approx(dropout.rate).margin(0.01));
  check_attention({shape, dtype}, Spacing::dense, [&](int64_t row, int64_t head, int64_t key) {
    return mask(row, head * length + key);
  });

  Attention later = shape;
  ++later.dropout.step;
  CHECK_FALSE(revealed_mask(later, dtype) == mask);
}

TEST_CASE("attention's dropout depends on no layout", "[attention]") {
  constexpr int64_t length = 90;
  const HostMatrix whole =
      revealed_mask({2, length, 4, 2, length, 1, /*causal=*/false, 0, dropout}, DType::fp32);
  // The second sample's last two heads, in a band that leaves out the first keys of a block.
  const Attention part{1, length, 2, 1, 3, 1, /*causal=*/true, /*window=*/21, dropout, 1, 2};
  check_attention({part, DType::fp32}, Spacing::dense, [&](int64_t row, int64_t head, int64_t key) {
    return whole(length + row, (2 + head) * length + key);
  });
}

TEST_CASE("attention survives scores whose exponentials overflow", "[attention]") {
  Problem problem({1, 40, 1, 1, 4}, DType::fp32);
  problem.attention.scale = 32;
  // The rounding of a score grows with it.
  CHECK(worst_error(run(problem).out, reference(problem, {}).out) <= 32 * tolerance(DType::fp32));
}

TEST_CASE("the planned workspace holds blocked attention if cuDNN refuses a shape", "[attention]") {
  const Attention shape = GENERATE(Attention{2, 8192, 32, 8, 128}, Attention{1, 4096, 6, 6, 256},
                                   Attention{1, 512, 1, 1, 64}, Attention{4, 100, 4, 2, 12});
  Device dry({.dry = true, .gpu = true});
  const auto rows_of = [&](int64_t heads) {
    return dry.compute().allocate(DType::bf16, shape.samples * shape.length,
                                  heads * shape.head_size);
  };
  const Buffer q = rows_of(shape.heads);
  const Buffer kv = rows_of(shape.kv_heads);
  kernels::AttentionCall call{.attention = shape, .in = {q, kv, kv}, .out = q};
  if (GENERATE(false, true)) {
    call.d_out = call.out;
    call.d_in = call.in;
  }
  const int64_t planned = kernels::gpu_workspace_bytes(call, /*deterministic=*/false);
  const kernels::Blocking blocking = kernels::gpu_blocking(call, planned);
  CHECK(shape.kv_heads % blocking.kv_heads == 0);
  CHECK(size_of(DType::fp32) * kernels::scratch_size(call, blocking) <= planned);
  if (!kernels::suits_cudnn(call)) CHECK(blocking.kv_heads == shape.kv_heads);
}

TEST_CASE("the planned workspace holds the accumulators of the kernels for Hopper", "[attention]") {
  const Attention shape = GENERATE(Attention{1, 8192, 8, 1, 128}, Attention{1, 8192, 4, 4, 128},
                                   Attention{2, 1024, 12, 12, 64}, Attention{64, 1024, 12, 12, 64});
  Device dry({.dry = true, .gpu = true});
  const int64_t tokens = shape.samples * shape.length;
  const Buffer q = dry.compute().allocate(DType::bf16, tokens, shape.heads * shape.head_size);
  const Buffer kv = dry.compute().allocate(DType::bf16, tokens, shape.kv_heads * shape.head_size);
  const kernels::AttentionCall call{
      .attention = shape, .in = {q, kv, kv}, .out = q, .d_out = q, .d_in = {q, kv, kv}};
  CHECK(kernels::gpu_workspace_bytes(call, /*deterministic=*/false) >=
        hopper::backward_workspace_bytes(tokens * shape.heads, tokens * shape.kv_heads,
                                         shape.head_size));
}

TEST_CASE("attention that no fused kernel takes has a reason", "[attention]") {
  using kernels::why_never_fused;
  CHECK(why_never_fused({.head_size = 256}, DType::bf16).empty());
  CHECK(why_never_fused({.head_size = 192, .value_head_size = 128}, DType::fp16).empty());
  CHECK(why_never_fused({.head_size = 64}, DType::fp32).ends_with("fp32"));
  CHECK(why_never_fused({.head_size = 64, .soft_cap = 50}, DType::bf16).ends_with("soft-capped"));
  CHECK_FALSE(why_never_fused({.head_size = 264}, DType::bf16).empty());
  CHECK_FALSE(why_never_fused({.head_size = 64, .value_head_size = 20}, DType::bf16).empty());
}

TEST_CASE("a slow path is reported once", "[attention]") {
  Device dry({.dry = true});
  std::vector<std::string> lines;
  send_warnings_to(dry, [&](const std::string& line) { lines.push_back(line); });
  for (const char* text : {"one", "two", "one"}) warn_once(dry, text);
  CHECK(lines == std::vector<std::string>{"warning: one", "warning: two"});
}
