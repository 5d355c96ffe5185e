#include "memory/chunk_plan.h"

#include <numeric>

#include "tests/support/catch.h"

namespace weft {
namespace {

ParameterSpec matrix(const std::string& name, int64_t rows, int64_t cols) {
  return {.rows = rows, .cols = cols, .parts = {{{name, {rows, cols}}, {0, 0, rows, cols}}}};
}

/// Units of one large and two small matrices, and a norm.
ParameterTable blocks(int count) {
  ParameterTable table;
  for (int unit = 0; unit < count; ++unit) {
    const std::string prefix = std::to_string(unit);
    table.begin_unit(0);
    ParameterSpec norm = matrix(prefix + "norm", 1, 10);
    norm.role = ParameterRole::vector;
    table.declare(norm);
    table.declare(matrix(prefix + "a", 8, 64));
    table.declare(matrix(prefix + "b", 8, 64));
    table.declare(matrix(prefix + "large", 64, 64));
  }
  return table;
}

}  // namespace

TEST_CASE("any run of a fused, padded matrix maps to the right elements of its tensors") {
  // Columns 0-1 are columns 3-4 of a, column 2 is padding, and columns 3-4 are rows 1-3 of b.
  const ParameterSpec spec{
      .rows = 3,
      .cols = 5,
      .parts = {{{"a", {3, 6}}, {0, 3, 3, 2}}, {{"b", {4, 2}}, {1, 0, 3, 2}, 0, 3}}};
  std::vector<float> places(15);
  std::iota(places.begin(), places.end(), 0.0F);
  for (int64_t first = 0; first < 15; ++first) {
    for (int64_t end = first + 1; end <= 15; ++end) {
      std::vector<int64_t> seen;
      const Tensor run = Tensor::over(&places[first], DType::fp32, 1, end - first);
      for (const auto& [tensor, box, values, space] : segments_of(spec, first, run, Space::host)) {
        for (int64_t index = 0; index < box.size(); ++index) {
          const int64_t row = index / box.cols;
          const int64_t col = index % box.cols;
          seen.push_back(static_cast<int64_t>(values.as<float>()[row * values.stride + col]));
          const int64_t place = (box.row + row) * 5 + box.col + col;
          REQUIRE(seen.back() == (tensor.name == "a" ? place - 3 : place - 5 + 3));
        }
      }
      int64_t real = 0;
      for (int64_t place = first; place < end; ++place) real += place % 5 == 2 ? 0 : 1;
      REQUIRE(std::ssize(seen) == real);
    }
  }
}

TEST_CASE("chunks keep to their size, and a larger parameter gets its own") {
  const ParameterTable table = blocks(4);
  const Mesh mesh({.data = 3}, 0);
  const ChunkPlan plan = plan_chunks(table.units(), mesh, 2048 * 4, {});
  std::vector<size_t> slots;
  for (const ChunkSpec& chunk : plan.chunks) {
    slots.push_back(chunk.slots.size());
    CHECK(chunk.size % (3 * 64) == 0);
  }
  CHECK(slots == std::vector<size_t>{4, 4, 1, 1, 4, 1, 1});
  CHECK(plan.chunks[1].units == std::vector{0, 1});
  CHECK(plan_chunks(table.units(), mesh, 0, {}).chunks.size() == 16);
}

TEST_CASE("the search finds a size at which no chunk straddles two blocks") {
  const ParameterTable table = blocks(6);
  const ChunkPlan plan = plan_chunks(table.units(), Mesh({}, 0), std::nullopt, {});
  REQUIRE(plan.chunks.size() == 7);
  for (const ChunkSpec& chunk : plan.chunks) {
    CHECK(chunk.units.size() == (chunk.traits().decays() ? 1 : 6));
  }
}

TEST_CASE("a parameter that two virtual stages use comes first, alone") {
  ParameterTable table;
  for (const int virtual_stage : {0, 2}) {
    table.begin_unit(virtual_stage);
    table.declare(matrix("own" + std::to_string(virtual_stage), 2, 2));
    table.declare(matrix("tied", 2, 2));
  }
  const ChunkPlan plan = plan_chunks(table.units(), Mesh({}, 0), 1 << 20, {});
  REQUIRE(plan.chunks.size() == 3);
  CHECK(plan.chunks[0].shared);
  CHECK(plan.chunks[0].units == std::vector{0, 1});
}

}  // namespace weft
