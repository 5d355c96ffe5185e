#include "memory/whole_matrices.h"

#include <algorithm>
#include <numeric>
#include <string>
#include <utility>

#include "kernels/elementwise.h"

namespace weft {
namespace {

// A round gives each rank several matrices, so that their different sizes even out. With small
// matrices it gives as many as several chunks hold, so that there are enough to batch.
constexpr int64_t matrices_per_round = 4;
constexpr int64_t chunks_per_round = 8;
constexpr int64_t most_batched_round_elements = int64_t{1} << 27;
// A stack of this size fills a GPU.
constexpr int64_t stack_elements = int64_t{1} << 25;
constexpr int64_t most_stacked = 4096;
// Tensor cores need rows of whole 16-byte words.
constexpr int64_t matrix_alignment = 8;

template <class Visitor>
void visit_parts(const Chunk& chunk, const Visitor& visitor) {
  for (const ChunkSlot& slot : chunk.spec().slots) {
    for (const ParameterPart& part : slot.parameter->spec.parts) visitor(slot, part);
  }
}

/// Returns a part's place in the whole buffer of its chunk.
Tensor part_in(const Tensor& whole, const ChunkSlot& slot, const ParameterPart& part) {
  const ParameterSpec& spec = slot.parameter->spec;
  return whole.col_range(slot.offset, spec.size())
      .reshaped(spec.rows, spec.cols)
      .row_range(part.row, part.box.rows)
      .col_range(part.col, part.box.cols);
}

}  // namespace

Group WholeMatrices::tensor_group(const Mesh& mesh, bool of_experts) {
  const int width = of_experts ? mesh.layout().expert_tensor : mesh.layout().tensor;
  Group members(width);
  std::iota(members.begin(), members.end(), mesh.rank() - mesh.rank() % width);
  return members;
}

WholeMatrices::WholeMatrices(const std::vector<Chunk*>& chunks, Device& device, Network& network,
                             const Mesh& mesh)
    : device_(device) {
  const Layout& layout = mesh.layout();
  const bool of_experts = chunks.at(0)->spec().traits().replication.of_experts;
  const int spacing = of_experts ? layout.dispatch_ranks() : layout.tensor;
  groups_ = layout.stage_ranks() / spacing;
  group_ = mesh.rank() % layout.stage_ranks() / spacing;
  tensor_ranks_ = &network.connect(tensor_group(mesh, of_experts));

  int64_t largest_matrix = 0;
  int64_t largest_chunk = 0;
  std::map<std::string, size_t> last_chunk_of;
  for (size_t index = 0; index < chunks.size(); ++index) {
    largest_chunk = std::max(largest_chunk, chunks[index]->spec().size);
    visit_parts(*chunks[index], [&](const ChunkSlot&, const ParameterPart& part) {
      largest_matrix = std::max(largest_matrix, part.tensor.size());
      last_chunk_of[part.tensor.name] = index;
    });
  }
  const int64_t round_elements =
      groups_ * std::max(matrices_per_round * largest_matrix,
                         std::min(chunks_per_round * largest_chunk, most_batched_round_elements));

  // A round may not end between two chunks that hold parts of one matrix.
  std::vector<Chunk*> open;
  int64_t elements = 0;
  size_t needed = 0;
  for (size_t index = 0; index < chunks.size(); ++index) {
    open.push_back(chunks[index]);
    elements += chunks[index]->spec().size;
    visit_parts(*chunks[index], [&](const ChunkSlot&, const ParameterPart& part) {
      needed = std::max(needed, last_chunk_of.at(part.tensor.name));
    });
    if (index + 1 < chunks.size() && (elements < round_elements || needed > index)) continue;
    rounds_.push_back(plan_round(std::exchange(open, {}), mesh));
    elements = 0;
  }
}

WholeMatrices::Round WholeMatrices::plan_round(std::vector<Chunk*> chunks, const Mesh& mesh) const {
  struct Source {
    const Chunk* chunk;
    const ChunkSlot* slot;
    const ParameterPart* part;
    Box box;  ///< In its matrix.
  };
  // The largest shapes come first, so that the ranks that get one more of them get fewer others.
  using Shape = std::pair<int64_t, int64_t>;
  const auto is_larger = [](const Shape& a, const Shape& b) {
    return std::pair(a.first * a.second, a.first) > std::pair(b.first * b.second, b.first);
  };
  using Name = std::pair<std::string, int64_t>;
  std::map<Shape, std::map<Name, std::vector<Source>>, decltype(is_larger)> by_shape;
  for (const Chunk* chunk : chunks) {
    visit_parts(*chunk, [&](const ChunkSlot& slot, const ParameterPart& part) {
      const auto [matrix, rows, cols, box] = find_matrix(part.tensor, part.fused, part.box);
      by_shape[{rows, cols}][{part.tensor.name, matrix}].push_back({chunk, &slot, &part, box});
    });
  }

  Round round{.chunks = std::move(chunks)};
  const int64_t width = tensor_ranks_->size();
  int64_t turn = 0;
  for (const auto& [shape, matrices] : by_shape) {
    const Batch empty{.rows = round_up(shape.first, matrix_alignment),
                      .cols = round_up(shape.second, matrix_alignment),
                      .has_gaps = (shape.first | shape.second) % matrix_alignment != 0};
    // The matrices are dealt to the ranks in turn, so this group's go round its members.
    std::vector<std::pair<int64_t, const std::vector<Source>*>> dealt;
    for (const auto& [name, sources] : matrices) {
      if (turn / width % groups_ == group_) dealt.emplace_back(turn % width, &sources);
      ++turn;
    }
    const int64_t most =
        width *
        std::clamp<int64_t>(stack_elements / (width * empty.rows * empty.cols), 1, most_stacked);
    for (int64_t first = 0; first < std::ssize(dealt); first += most) {
      const int64_t count = std::min(most, std::ssize(dealt) - first);
      Batch& batch = round.batches.emplace_back(empty);
      batch.depth = divide_up(count, width);
      for (int64_t index = 0; index < count; ++index) {
        const auto& [owner, sources] = dealt[first + index];
        batch.own_count += owner == tensor_ranks_->rank() ? 1 : 0;
        for (const Source& source : *sources) {
          const int holders = source.slot->parameter->spec.replication.tensor_ranks;
          Box in_stacks = source.box;
          in_stacks.row += (owner * batch.depth + index / width) * batch.rows;
          batch.parts.push_back(round.parts.size());
          round.parts_of[source.chunk].push_back(round.parts.size());
          round.parts.push_back({.slot = source.slot,
                                 .source = source.part,
                                 .sends = mesh.rank() % holders == 0,
                                 .in_stacks = in_stacks});
        }
      }
    }
  }
  return round;
}

void WholeMatrices::update(const UpdateStep& step) {
  for (Round& round : rounds_) {
    collect(round, step);
    for (const Batch& batch : round.batches) transform(round, batch);
    distribute(round, step);
  }
}

// In collect() and distribute(), one chunk's collective overlaps the kernels of its neighbours.
void WholeMatrices::collect(Round& round, const UpdateStep& step) {
  Stream& compute = device_.compute();
  ChunkDirection next = round.chunks[0]->gather_direction(step);
  for (size_t index = 0; index < round.chunks.size(); ++index) {
    const ChunkDirection direction = std::exchange(next, {});
    if (index + 1 < round.chunks.size()) next = round.chunks[index + 1]->gather_direction(step);
    compute.wait(direction.ready);
    for (const size_t number : round.parts_of[round.chunks[index]]) {
      Part& part = round.parts[number];
      if (!part.sends) continue;
      const Tensor values = part_in(direction.values, *part.slot, *part.source);
      part.values = compute.allocate(DType::bf16, values.rows, values.cols);
      kernels::copy(compute, values, part.values);
    }
  }
}

void WholeMatrices::transform(Round& round, const Batch& batch) {
  Stream& compute = device_.compute();
  Stream& state = device_.stream(Stream::Role::state);
  const int width = tensor_ranks_->size();
  const int64_t stack_rows = batch.depth * batch.rows;
  const Buffer stacks = compute.allocate(DType::bf16, width * stack_rows, batch.cols);
  const Tensor own = stacks.row_range(tensor_ranks_->rank() * stack_rows, stack_rows);
  const auto each_part = [&](const auto& visitor) {
    for (const size_t number : batch.parts) {
      const Part& part = round.parts[number];
      if (!part.sends) continue;
      const Box& box = part.in_stacks;
      visitor(part.values, stacks.row_range(box.row, box.rows).col_range(box.col, box.cols));
    }
  };
  const auto communicate = [&](const auto& collective) {
    if (width == 1) return;
    state.wait(compute);
    collective();
    compute.wait(state);
  };

  if (width > 1 || batch.has_gaps) kernels::fill(compute, 0, stacks);
  each_part([&](const Tensor& part, const Tensor& place) { kernels::copy(compute, part, place); });
  communicate([&] { tensor_ranks_->reduce_scatter(state, stacks, own); });
  round.chunks[0]->spec().rule->transform(compute, own.row_range(0, batch.own_count * batch.rows),
                                          batch.own_count);
  communicate([&] { tensor_ranks_->all_gather(state, own, stacks); });
  each_part([&](const Tensor& part, const Tensor& place) { kernels::copy(compute, place, part); });
}

void WholeMatrices::distribute(Round& round, const UpdateStep& step) {
  Stream& compute = device_.compute();
  const auto start = [&](Chunk& chunk) {
    ChunkDirection direction{compute.allocate(DType::bf16, 1, chunk.spec().size)};
    // A lone rank fills in every part, and on the device nothing reads the padding between them.
    if (groups_ * tensor_ranks_->size() > 1 || chunk.space() == Space::host)
      kernels::fill(compute, 0, direction.values);
    for (const size_t number : round.parts_of[&chunk]) {
      Part& part = round.parts[number];
      if (!part.sends) continue;
      kernels::copy(compute, part.values, part_in(direction.values, *part.slot, *part.source));
      part.values = {};
    }
    chunk.sum_direction(direction);
    return direction;
  };
  ChunkDirection next = start(*round.chunks[0]);
  for (size_t index = 0; index < round.chunks.size(); ++index) {
    const ChunkDirection direction = std::exchange(next, {});
    if (index + 1 < round.chunks.size()) next = start(*round.chunks[index + 1]);
    round.chunks[index]->update(step, direction);
  }
}

}  // namespace weft
