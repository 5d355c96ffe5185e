// The pass through experts that are spread over a dispatch group. While one round is multiplied,
// the next arrives and the one before it returns. That leaves the two ends of each pass, which
// weight gradients cover, because nothing waits for those:
//
//   forward   the host's wait for the counts, and the first round   the first matrix's gradients,
//             the last round's return                               from an earlier micro-batch
//   backward  the last round's return                               the second matrix's gradients
//
// The operands of a postponed gradient are the buffers that its layer had kept, so they are freed
// as fast as the next forward pass needs memory.
#include <algorithm>
#include <utility>

#include "kernels/routing.h"
#include "model/keep_policy.h"
#include "model/moe/dispatch.h"
#include "model/moe/expert_pass.h"
#include "model/moe/expert_pool.h"

namespace weft {
namespace {

/// A slot's dot product returns at the end of its gradient's row, in columns that keep the rows
/// aligned.
constexpr int64_t dot_cols = 16;

Tensor dots_in(const Tensor& rows) {
  return {rows.col_range(rows.cols - dot_cols, 1).data, DType::fp32, rows.rows, 1,
          rows.stride * size_of(rows.dtype) / size_of(DType::fp32)};
}

int64_t kept_row_bytes(const ModelContext& context, const Experts& experts) {
  const int64_t size = size_of(context.dtype);
  return context.config.hidden * (context.fp8 && context.config.adapters.rank == 0 ? 1 : size) +
         experts.expanded_width() * size;
}

int64_t rows_of_room(const ModelContext& context, const Experts& experts) {
  if (context.expert_pool == nullptr) return INT64_MAX;
  const int64_t bytes =
      context.expert_pool->free_bytes() + context.weight_gradients.postponed_bytes();
  return std::max<int64_t>(bytes, 0) / kept_row_bytes(context, experts);
}

class DispatchedPass final : public ExpertPass {
 public:
  DispatchedPass(const ModelContext& context, const Experts& experts, const RoundLimits& limits,
                 const Tensor& choices)
      : context_(context),
        experts_(experts),
        gradients_(context.weight_gradients),
        least_rounds_(limits.least_rounds),
        dispatch_(context, limits, choices, rows_of_room(context, experts)) {}

  const Tensor& slots() const override { return dispatch_.slots(); }

  void forward(const MicroBatch& batch, const Tensor& input, const Meanwhile& meanwhile) override {
    Stream& compute = context_.compute;
    const bool keeps = keep_policy(context_, batch).products;
    places_ = experts_.place_slots(batch, slots());
    results_ = context_.allocate(returned_rows(), input.cols);
    kernels::permute(compute, slots(), input, results_.row_range(0, slots().size()));
    PendingRows arriving = start_first_round(keeps, meanwhile);

    saved_.resize(round_count());
    for (int64_t round = 0; round < round_count(); ++round) {
      PendingRows next;
      if (round + 1 < round_count()) next = dispatch_.send(round + 1, results_, compute.record());
      const bool is_kept = keeps && dispatch_.rounds()[round].is_kept;
      Buffer places;
      const ExpertRows rows = expert_rows(round, places);
      Experts::Saved saved = experts_.expand({arriving.take(), rows}, is_kept, /*contracts=*/true);
      Buffer partial = experts_.contract(saved);
      if (is_kept) saved_[round] = std::move(saved);
      return_round(round, std::move(partial), results_);
      arriving = std::move(next);
    }
    for (int64_t round = 1; round < least_rounds_; ++round) gradients_.run_oldest();
  }

  Buffer& results() override {
    returning_.get();
    return results_;
  }

  void drop_activations() override {
    results() = {};
    saved_.clear();
  }

  Gradients backward(const MicroBatch& batch, const Tensor& input, Buffer d_results,
                     const Meanwhile& meanwhile) override {
    const bool has_dots = experts_.gives_dots();
    Gradients returned;
    if (has_dots) {
      returned.d_slots =
          context_.allocate(returned_rows(), round_up(input.cols, dot_cols) + dot_cols);
      returned.dots = dots_in(returned.d_slots);
    }
    Buffer sorted;
    if (dispatch_.sends_again()) {
      sorted = dispatch_.arena().allocate(input.dtype, slots().size(), input.cols);
      kernels::permute(context_.compute, slots(), input, sorted);
    }
    const auto start = [&](int64_t round) {
      return Arriving{dispatch_.send(round, d_results, context_.compute.record()),
                      dispatch_.send_again(round, sorted)};
    };

    Arriving arriving = start(0);
    meanwhile();
    const bool postpones = context_.postpones_expert_gradients && batch.later_micro_batches > 0;
    if (!postpones) gradients_.run_postponed();
    WeightGradients::Products waiting;
    for (int64_t round = 0; round < round_count(); ++round) {
      Arriving next;
      if (round + 1 < round_count()) next = start(round + 1);
      backward_round(round, std::move(arriving), has_dots ? returned.d_slots : d_results, postpones,
                     waiting);
      // The last two rounds' gradients together cover the last return.
      if (round + 2 != round_count()) gradients_.run(std::exchange(waiting, {}));
      arriving = std::move(next);
    }
    returning_.get();
    if (!has_dots) returned.d_slots = std::move(d_results);
    return returned;
  }

 private:
  struct Arriving {
    PendingRows d_output;
    PendingRows input;  ///< Has rows only if this rank did not keep the round.
  };

  int64_t round_count() const { return std::ssize(dispatch_.rounds()); }
  int64_t returned_rows() const { return context_.mesh.layout().expert_tensor * slots().size(); }

  /// Collective. If adapters need the rows' tokens for dropout, this fetches those into `places`.
  ExpertRows expert_rows(int64_t round, Buffer& places) const {
    if (places_) places = dispatch_.send(round, places_, context_.compute.record()).take();
    ExpertRows rows = dispatch_.expert_rows(round);
    rows.places = places;
    return rows;
  }

  /// Gives the device work before the host waits for the counts. The all-to-all must not wait for
  /// that work, so nothing in the pool may be freed until its buffer has been allocated.
  PendingRows start_first_round(bool keeps, const Meanwhile& meanwhile) {
    Stream& compute = context_.compute;
    Event ready = compute.record();
    dispatch_.leave_room_for(returned_rows() / least_rounds_);
    meanwhile();
    WeightGradients::Products running = gradients_.run_oldest();
    dispatch_.wait_for_counts();

    ExpertPool* pool = context_.expert_pool;
    if (pool == nullptr) return dispatch_.send(0, results_, compute.record());
    int64_t bytes = 0;
    for (const Round& round : dispatch_.rounds()) {
      if (keeps && round.is_kept) bytes += round.rows() * kept_row_bytes(context_, experts_);
    }
    pool->will_keep(bytes);
    while (bytes > pool->free_bytes() && (!running.empty() || gradients_.has_postponed())) {
      if (running.empty()) gradients_.run_oldest();
      running.clear();
      ready = compute.record();
    }
    return dispatch_.send(0, results_, ready);
  }

  void return_round(int64_t round, Buffer partial, const Tensor& returned) {
    PendingRows earlier =
        std::exchange(returning_, dispatch_.send_back(round, std::move(partial), returned));
    earlier.get();
  }

  /// Appends the weight gradients that are neither run nor postponed to `waiting`.
  void backward_round(int64_t round, Arriving arriving, const Tensor& returned, bool postpones,
                      WeightGradients::Products& waiting) {
    Buffer places;
    const ExpertRows rows = expert_rows(round, places);
    const bool is_kept = dispatch_.rounds()[round].is_kept;
    Buffer input = arriving.input.take();
    Experts::Saved saved = is_kept ? std::move(saved_[round])
                                   : experts_.expand({std::move(input), rows}, /*keeps_input=*/true,
                                                     /*contracts=*/false);
    saved.input.sorted.places = saved.expanded.sorted.places = places;

    Buffer d_input = rows.arena->allocate(returned.dtype, rows.used, returned.cols);
    Operand d_expanded;
    gradients_.collect(waiting, [&] {
      d_expanded =
          experts_.backward_to_expanded(std::move(saved.expanded), arriving.d_output.take(),
                                        experts_.gives_dots() ? dots_in(d_input) : Tensor{});
    });
    experts_.first().input_gradient(d_expanded, d_input.col_range(0, context_.config.hidden));
    return_round(round, std::move(d_input), returned);

    WeightGradients::Products products;
    gradients_.collect(products, [&] {
      experts_.first().add_weight_gradient(std::move(saved.input), std::move(d_expanded));
    });
    if (postpones && is_kept) return gradients_.postpone(std::move(products));
    // A weight's gradients are added in one order, whatever was kept, so memory changes no bit.
    gradients_.run_postponed();
    gradients_.run(products);
  }

  const ModelContext& context_;
  const Experts& experts_;
  WeightGradients& gradients_;
  int64_t least_rounds_;
  Dispatch dispatch_;
  std::vector<Experts::Saved> saved_;  ///< One for each round, and empty unless that is kept.
  Buffer results_;                     ///< The slots are sent from here, and return in place.
  PendingRows returning_;
  Buffer places_;
};

}  // namespace

RoundLimits prepare_rounds(const ModelContext& context, const Experts& experts) {
  const Layout& layout = context.mesh.layout();
  const int64_t hidden = context.config.hidden;
  const int64_t size = size_of(context.dtype);
  const int64_t slots = context.rows.own_rows * context.config.moe.top_k;
  const int64_t even = slots * layout.expert_tensor;
  // A smaller all-to-all is mostly latency, which a second round would only double.
  constexpr int64_t least_split_bytes = int64_t{8} << 20;
  const int64_t least_rounds = even * hidden * size >= least_split_bytes ? 2 : 1;
  const RoundLimits limits{least_rounds, divide_up(5 * even, 4 * least_rounds)};
  if (context.expert_pool == nullptr) return limits;

  // The backward pass has the most in flight: the next round's gradient and input, this round's
  // with their input gradient, and the previous round's two gradients. An fp8 cast pads each
  // expert.
  const int64_t padding =
      context.fp8 ? kernels::transposed_start(context.config.moe.experts / layout.expert, 0) : 0;
  int64_t row = 7 * (hidden + dot_cols) + 2 * (experts.expanded_width() + experts.width());
  // Adapters add a term of a product, the two inputs after dropout, and the products of low rank.
  if (const int64_t rank = context.config.adapters.rank; rank > 0) {
    row += 3 * (hidden + experts.width()) + 16 * round_up(rank, operand_alignment(context));
  }
  constexpr int64_t small_buffers = 32 * Arena::alignment;
  context.expert_pool->serve(
      ((limits.capacity + padding) * row + slots * hidden) * size + small_buffers,
      static_cast<double>(Dispatch::most_rows(context, context.rows.own_rows)) /
          static_cast<double>(even));
  return limits;
}

std::unique_ptr<ExpertPass> start_dispatched_pass(const ModelContext& context,
                                                  const Experts& experts, const RoundLimits& limits,
                                                  const Tensor& choices) {
  return std::make_unique<DispatchedPass>(context, experts, limits, choices);
}

}  // namespace weft
