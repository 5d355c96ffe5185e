#include "kernels/attention.h"

#include <algorithm>
#include <limits>

#include "kernels/dry_listener.h"
#include "kernels/runtime/blocked_attention.h"
#include "kernels/runtime/segment_batches.h"
#include "kernels/runtime/state.h"

namespace weft::kernels {
namespace {

void check_shapes(const AttentionCall& call) {
  const Attention& attention = call.attention;
  expect(attention.kv_heads > 0 && attention.heads % attention.kv_heads == 0,
         "each key head to serve as many query heads");
  const auto holds = [&](const Tensor& tensor, int64_t cols) {
    return tensor.dtype == call.out.dtype && tensor.rows == attention.samples * attention.length &&
           tensor.cols == cols;
  };
  const auto holds_all = [&](const Qkv& qkv, const Tensor& out) {
    return holds(qkv.q, attention.heads * attention.head_size) &&
           holds(qkv.k, attention.kv_heads * attention.head_size) &&
           holds(qkv.v, attention.kv_heads * attention.value_size()) &&
           holds(out, attention.heads * attention.value_size());
  };
  expect(holds_all(call.in, call.out) && (!call.backward() || holds_all(call.d_in, call.d_out)),
         "attention's tensors to be of one type, with a row for each token");
  const auto lists = [](const Tensor& tensor, DType dtype, int64_t count) {
    return tensor.dtype == dtype && tensor.contiguous() && tensor.size() == count;
  };
  expect(lists(call.log_sums, DType::fp32, call.out.rows * attention.heads),
         "an fp32 log sum for each query");
  expect(!attention.lengths || lists(attention.lengths, DType::i32, attention.samples),
         "an i32 length for each sample");
  const Tensor& starts = attention.segment_starts;
  expect(!starts ||
             (attention.samples == 1 && !attention.lengths && starts.size() > 1 &&
              lists(starts, DType::i32, starts.size()) && attention.host_segment_starts.size() > 1),
         "one pack, with an i32 start for each segment and an end, on the device and on the host");
}

/// Counts the pairs of a query and a key that it sees, in one head of one sample or pack.
int64_t visible_pairs(const Attention& attention) {
  const auto pairs_in = [&](int64_t start, int64_t end) {
    const int64_t first_query = std::max(start, attention.query_offset);
    const int64_t first_key = std::max(start, attention.key_offset);
    const int64_t queries = std::min(end, attention.query_offset + attention.length) - first_query;
    const int64_t keys = std::min(end, attention.key_offset + attention.length) - first_key;
    if (queries <= 0 || keys <= 0) return int64_t{0};
    // The pairs in which the key's position is at most `ahead` after the query's.
    const auto pairs_up_to = [&](int64_t ahead) {
      const auto triangle = [](int64_t side) { return side > 0 ? side * (side + 1) / 2 : 0; };
      const int64_t side = queries + first_query + ahead - first_key;
      return triangle(side) - triangle(side - queries) - triangle(side - keys) +
             triangle(side - queries - keys);
    };
    return (attention.causal ? pairs_up_to(0) : queries * keys) -
           (attention.window > 0 ? pairs_up_to(-attention.window) : 0);
  };
  const std::span<const int32_t> starts = attention.host_segment_starts;
  if (starts.empty()) return pairs_in(0, std::numeric_limits<int64_t>::max());
  int64_t pairs = 0;
  for (size_t end = 1; end < starts.size(); ++end) pairs += pairs_in(starts[end - 1], starts[end]);
  return pairs;
}

Cost cost_of(const AttentionCall& call) {
  const Attention& attention = call.attention;
  const int64_t bytes =
      call.in.q.bytes() + call.in.k.bytes() + call.in.v.bytes() + call.out.bytes();
  const int64_t flops = 2 * attention.samples * attention.heads *
                        (attention.head_size + attention.value_size()) * visible_pairs(attention);
  // Making the scores again is this method's choice, not part of the least work.
  return call.backward() ? Cost{2 * bytes, 2 * flops} : Cost{bytes, flops};
}

/// Whether the types, sizes and alignments allow any fused kernel.
bool is_fusable(const AttentionCall& call) {
  const Attention& attention = call.attention;
  const Tensor tensors[] = {call.in.q,   call.in.k,   call.in.v,   call.out,
                            call.d_in.q, call.d_in.k, call.d_in.v, call.d_out};
  return attention.length > 1 && why_never_fused(attention, call.out.dtype).empty() &&
         std::ranges::all_of(tensors, on_16_bytes);
}

int64_t cudnn_workspace_bytes(const AttentionCall& call, bool deterministic) {
  const Attention& attention = call.attention;
  if (attention.segment_starts) {
    const SegmentBatch batch = largest_segment_batch(call);
    return batch.bytes + gpu_workspace_bytes(batch.padded, deterministic);
  }
  constexpr int64_t bookkeeping_bytes = 64 << 10;
  if (!call.backward()) return bookkeeping_bytes;
  // For each query: two fp32 numbers, and either its fp32 gradient or its 16-bit score gradients.
  const int64_t length = round_up(attention.length, 128);
  int64_t query_bytes = 8 + (deterministic ? 2 * length : 4 * attention.head_size);
  // Shared keys and values first get a 16-bit gradient from each query head.
  if (attention.kv_heads < attention.heads) query_bytes += 4 * attention.head_size;
  return bookkeeping_bytes + attention.samples * attention.heads * length * query_bytes;
}

int64_t hopper_workspace_bytes(const AttentionCall& call, bool deterministic) {
  const Attention& attention = call.attention;
  const hopper::Request request = hopper_request(call, deterministic);
  const int64_t rows = attention.samples * attention.length;
  return hopper::shared_workspace_bytes(request.banded(), request.drops, attention.length,
                                        attention.heads) +
         (call.backward()
              ? hopper::backward_workspace_bytes(rows * attention.heads, rows * attention.kv_heads,
                                                 attention.head_size)
              : 0);
}

void attend(Stream& stream, std::string_view name, const AttentionCall& call) {
  expect(stream.role() == Stream::Role::compute, "kernels on the compute stream");
  if (call.out.size() == 0) return;
  check_shapes(call);
  const DeviceOptions& options = stream.device().options();
  const Buffer workspace =
      options.gpu ? stream.allocate(DType::u8, 1, gpu_workspace_bytes(call, options.deterministic))
                  : Buffer();
  if (DryListener* listener = listener_of(stream.device())) {
    const Attention& attention = call.attention;
    listener->expect_shape(AttentionShape{
        attention.samples, attention.length, attention.heads, attention.kv_heads,
        attention.head_size, suits_hopper(call, options.deterministic), suits_cudnn(call)});
  }
  stream.device().state().sharing.let_call_start(stream);
  const Launch launch(stream, name, cost_of(call));
  if (!launch.dry()) stream.device().state().attender->attend(call, workspace);
}

}  // namespace

std::string_view why_never_fused(const Attention& attention, DType dtype) {
  const auto fits = [](int64_t head_size) { return head_size % 8 == 0 && head_size <= 256; };
  if (dtype == DType::fp32) return "it runs in fp32";
  if (attention.soft_cap != 0) return "its scores are soft-capped";
  if (fits(attention.head_size) && fits(attention.value_size())) return {};
  return "its head size is not a multiple of 8 up to 256";
}

bool suits_cudnn(const AttentionCall& call) {
  const Attention& attention = call.attention;
  const bool reaches_beyond = attention.is_block && (attention.lengths || attention.segment_starts);
  return is_fusable(call) && attention.query_offset == 0 && attention.key_offset == 0 &&
         !reaches_beyond;
}

hopper::Request hopper_request(const AttentionCall& call, bool deterministic) {
  const Attention& attention = call.attention;
  return {.backward = call.backward(),
          .deterministic = deterministic,
          .causal = attention.causal,
          .drops = attention.dropout.rate != 0,
          .head_size = attention.head_size,
          .length = attention.length,
          .window = attention.window,
          .packed = static_cast<bool>(attention.segment_starts),
          .shifted = attention.query_offset != attention.key_offset};
}

bool suits_hopper(const AttentionCall& call, bool deterministic) {
  const Attention& attention = call.attention;
  return is_fusable(call) && !attention.lengths && attention.scale > 0 &&
         attention.value_size() == attention.head_size &&
         hopper::takes(hopper_request(call, deterministic));
}

int64_t gpu_workspace_bytes(const AttentionCall& call, bool deterministic) {
  // Only cuDNN knows whether it will refuse a shape that suits it. Blocked attention then works on
  // as few as one head at a time, whose scratch is far below a step's peak.
  const bool fused = suits_cudnn(call);
  const bool own = suits_hopper(call, deterministic);
  const Blocking blocking =
      gpu_blocking(call, fused || own ? 0 : std::numeric_limits<int64_t>::max());
  // The bound is the same on every GPU, so it covers every method that some GPU would use.
  return std::max({size_of(DType::fp32) * scratch_size(call, blocking),
                   fused ? cudnn_workspace_bytes(call, deterministic) : 0,
                   own ? hopper_workspace_bytes(call, deterministic) : 0});
}

void attention_forward(Stream& stream, const Attention& attention, const Qkv& in, const Tensor& out,
                       const Tensor& log_sums) {
  attend(stream, "attention_forward", {attention, in, out, log_sums});
}

void attention_backward(Stream& stream, const Attention& attention, const Qkv& in,
                        const Tensor& out, const Tensor& log_sums, const Tensor& d_out,
                        const Qkv& d_in) {
  attend(stream, "attention_backward", {attention, in, out, log_sums, d_out, d_in});
}

}  // namespace weft::kernels
