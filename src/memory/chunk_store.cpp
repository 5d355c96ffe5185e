#include "memory/chunk_store.h"

#include <algorithm>

#include "kernels/elementwise.h"

namespace weft {
namespace {

constexpr int forward_visits_to_hide_a_reduction = 3;

}  // namespace

ChunkStore::ChunkStore(const std::vector<UnitParameters>& units, ChunkOptions options,
                       Device& device, Network& network, const Mesh& mesh)
    : options_(std::move(options)),
      device_(device),
      squares_(device.compute().allocate(DType::fp64, 1, 1)),
      unit_chunks_(units.size()) {
  ChunkPlan plan = plan_chunks(units, mesh, options_.memory.chunk_bytes, options_.rules);
  int64_t elements = 0;
  for (ChunkSpec& spec : plan.chunks) {
    const Space space = std::ssize(chunks_) < options_.device_chunks ? Space::device : Space::host;
    Chunk& chunk = chunks_.emplace_back(std::move(spec), options_, space, device, network, mesh);
    if (chunk.spec().rule != nullptr) trained_.push_back(&chunk);
    for (const int unit : chunk.spec().units) unit_chunks_[unit].push_back(&chunk);
    chunk.count_bytes(summary_.device, summary_.host);
    summary_.host_chunks += space == Space::host ? 1 : 0;
    elements += chunk.spec().size;
  }
  for (const bool of_experts : {false, true}) {
    std::vector<Chunk*> matrices = trained_;
    std::erase_if(matrices, [&](const Chunk* chunk) {
      const ChunkSpec& spec = chunk->spec();
      return !spec.rule->transform || spec.traits().replication.of_experts != of_experts;
    });
    if (!matrices.empty()) whole_matrices_.emplace_back(matrices, device, network, mesh);
  }
  if (options_.audits && !trained_.empty()) {
    checksums_.emplace(device);
    for (Chunk* chunk : trained_) chunk->keep_checksums(checksums_->in(chunk->space()));
  }
  summary_.chunks = std::ssize(chunks_);
  summary_.chunk_bytes = plan.chunk_bytes;
  summary_.waste = static_cast<double>(plan.padding) / static_cast<double>(elements);
}

void ChunkStore::acquire(const Visit& visit) {
  const std::vector<Chunk*>& chunks = unit_chunks_[visit.unit];
  for (Chunk* chunk : chunks) chunk->prefetch();
  if (visit.next_unit) {
    for (Chunk* chunk : unit_chunks_[*visit.next_unit]) chunk->prefetch();
  }
  for (Chunk* chunk : chunks) {
    if (visit.backward) chunk->acquire_gradient();
    chunk->acquire_weights();
  }
}

void ChunkStore::release(const Visit& visit) {
  std::vector<Chunk*> complete;
  for (Chunk* chunk : unit_chunks_[visit.unit]) {
    const std::vector<int>& users = chunk->spec().units;
    if (!visit.next_unit || !std::binary_search(users.begin(), users.end(), *visit.next_unit)) {
      chunk->evict();
    }
    if (visit.backward && chunk->spec().rule != nullptr && visit.unit == users.front() &&
        !chunk->spec().shared && (visit.last_micro_batch || !chunk->gradient_is_resident())) {
      complete.push_back(chunk);
    }
  }
  if (complete.empty()) {
    // The last reductions of a backward pass would otherwise keep their buffers for the whole of
    // the next forward pass, and so add to its peak.
    if (!visit.backward && ++forward_visits_ > forward_visits_to_hide_a_reduction) {
      advance_reductions();
    }
    return;
  }
  forward_visits_ = 0;
  // The embedding's backward pass is too short to hide the reduction of the first block.
  const auto is_table = [](const Chunk* chunk) {
    return chunk->spec().traits().role == ParameterRole::embedding;
  };
  const auto is_in_flight = [&](const Chunk* chunk) {
    return std::ranges::count(reducing_, chunk, &std::pair<Chunk*, Reduction>::first) > 0;
  };
  if (visit.unit > 0 || std::ranges::none_of(complete, is_table) ||
      std::ranges::any_of(complete, is_in_flight)) {
    advance_reductions();
  }
  start_reductions(complete, visit.last_micro_batch);
}

void ChunkStore::start_reductions(const std::vector<Chunk*>& complete, bool last) {
  for (Chunk* chunk : complete) reducing_.emplace_back(chunk, chunk->start_reduction(last));
}

// Pending reductions advance by one stage whenever new ones start. Each stage therefore overlaps
// one unit's backward pass, and the number of buffers in flight is bounded.
void ChunkStore::advance_reductions() {
  for (const Reduction& reduction : downloading_) device_.compute().wait(reduction.done);
  downloading_.clear();
  for (auto& [chunk, reduction] : reducing_) {
    chunk->finish_reduction(reduction, squares_);
    if (reduction.transient) downloading_.push_back(std::move(reduction));
  }
  reducing_.clear();
}

void ChunkStore::finish_gradients() {
  std::vector<Chunk*> shared;
  for (Chunk* chunk : trained_) {
    if (chunk->spec().shared) shared.push_back(chunk);
  }
  advance_reductions();
  start_reductions(shared, true);
  while (!reducing_.empty() || !downloading_.empty()) advance_reductions();
}

void ChunkStore::update(const UpdateStep& step) {
  if (checksums_) checksums_->begin_pass();
  measure_next_update(step.measures_norms);
  for (WholeMatrices& matrices : whole_matrices_) matrices.update(step);
  const auto update_elements = [&](Chunk* chunk) {
    if (!chunk->spec().rule->transform) chunk->update(step);
  };
  // The device updates its chunks while the host updates the offloaded ones, in the order in which
  // their gradients arrive. Collectives always follow the order of the chunks, because replicas may
  // offload different ones.
  const auto first_on_host = std::ranges::find(trained_, Space::host, &Chunk::space);
  std::for_each(trained_.begin(), first_on_host, [&](Chunk* chunk) {
    update_elements(chunk);
    chunk->share_weights();
  });
  std::for_each(trained_.rbegin(), std::make_reverse_iterator(first_on_host), update_elements);
  std::for_each(first_on_host, trained_.end(), [](Chunk* chunk) { chunk->share_weights(); });
  if (checksums_) checksums_->end_pass();
}

void ChunkStore::measure_next_update(bool measures) {
  int64_t rows = 0;
  for (const Chunk* chunk : trained_) rows += std::ssize(chunk->spec().slots);
  measured_ = {};
  if (measures) measured_ = device_.compute().allocate(DType::fp64, rows, Chunk::squares_columns);
  kernels::fill(device_.compute(), 0, measured_);
  int64_t row = 0;
  for (Chunk* chunk : trained_) {
    const int64_t slots = std::ssize(chunk->spec().slots);
    chunk->measure_into(measures ? measured_.row_range(row, slots) : Tensor{});
    row += slots;
  }
}

std::vector<ParameterSquares> ChunkStore::measured_squares() {
  const Buffer measured = std::exchange(measured_, {});
  std::vector<double> sums(measured.size());
  device_.compute().transfer(measured,
                             Tensor::over(sums.data(), DType::fp64, measured.rows, measured.cols));
  device_.compute().synchronize();
  std::vector<ParameterSquares> squares;
  auto next = sums.begin();
  for (const Chunk* chunk : trained_) {
    for (const ChunkSlot& slot : chunk->spec().slots) {
      squares.push_back({slot.parameter->spec.parts.at(0).tensor.name});
      for (double& sum : squares.back().sums) sum = *next++;
    }
  }
  return squares;
}

void ChunkStore::settle_checksums(bool rereads) {
  if (!checksums_) return;
  if (rereads) {
    // The host reads offloaded shards at once, and a GPU may still be delivering those of a fill().
    device_.compute().synchronize();
    checksums_->begin_pass();
    for (Chunk* chunk : trained_) chunk->add_checksums();
    checksums_->end_pass();
  }
  checksums_->settle();
}

void ChunkStore::discard_gradients() {
  for (Chunk& chunk : chunks_) chunk.clear_gradient();
}

void ChunkStore::add_to_buffers(const SegmentFiller& filler) {
  for (Chunk& chunk : chunks_) {
    if (chunk.spec().traits().role != ParameterRole::buffer) continue;
    chunk.add_to_weights(filler);
    chunk.share_weights();
  }
}

void ChunkStore::fill(std::string_view field, const SegmentFiller& filler) {
  if (checksums_) checksums_->forget();
  for (Chunk& chunk : chunks_) chunk.fill(field, filler);
}

void ChunkStore::share_weights() {
  for (Chunk& chunk : chunks_) chunk.share_weights();
}

std::vector<Segment> ChunkStore::owned_segments(std::string_view field) const {
  std::vector<Segment> segments;
  for (const Chunk& chunk : chunks_) {
    for (Segment& segment : chunk.owned_segments(field)) segments.push_back(std::move(segment));
  }
  return segments;
}

}  // namespace weft
