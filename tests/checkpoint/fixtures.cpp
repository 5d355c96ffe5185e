#include "tests/checkpoint/fixtures.h"

#include <algorithm>
#include <sstream>

namespace weft::testing {

namespace fs = std::filesystem;

namespace {

World* the_world = nullptr;
Device* the_device = nullptr;

}  // namespace

World& world() { return *the_world; }
Device& device() { return *the_device; }

void on_first_rank(const std::function<void()>& work) {
  world().barrier();
  world().agree([&] {
    if (world().rank() == 0) work();
  });
}

float known_value(const NamedTensor& tensor, int64_t row, int64_t col, int64_t step) {
  return static_cast<float>((row * tensor.cols() + col) % 1000003 + 1009 * std::ssize(tensor.name) +
                            17 * step);
}

Shares::Shares(const std::vector<NamedTensor>& tensors, int64_t step, unsigned seed, int owners)
    : random_(seed) {
  for (const NamedTensor& tensor : tensors) {
    deal(tensor, {0, 0, tensor.rows(), tensor.cols()}, owners == 1 ? 0 : 3, step, owners);
  }
}

void Shares::deal(const NamedTensor& tensor, const Box& box, int cuts, int64_t step, int owners) {
  if (cuts == 0) {
    if (static_cast<int>(random_() % owners) == world().rank()) add(tensor, box, step);
    return;
  }
  Box first = box;
  Box second = box;
  if (random_() % 2 == 0) {
    first.rows = static_cast<int64_t>(random_() % (box.rows + 1));
    second = {box.row + first.rows, box.col, box.rows - first.rows, box.cols};
  } else {
    first.cols = static_cast<int64_t>(random_() % (box.cols + 1));
    second = {box.row, box.col + first.cols, box.rows, box.cols - first.cols};
  }
  for (const Box& half : {first, second}) deal(tensor, half, cuts - 1, step, owners);
}

void Shares::add(const NamedTensor& tensor, const Box& box, int64_t step) {
  const Space space = segments.size() % 3 == 2 ? Space::host : Space::device;
  const int64_t stride = box.cols + std::ssize(segments) % 2 * 3;
  const Buffer host = device().arena(Space::host).allocate(DType::fp32, box.rows, box.cols);
  for (int64_t at = 0; at < box.size(); ++at) {
    host.as<float>()[at] =
        known_value(tensor, box.row + at / box.cols, box.col + at % box.cols, step);
  }
  buffers_.push_back(device().arena(space).allocate(DType::fp32, box.rows, stride));
  segments.push_back({tensor, box, buffers_.back().col_range(0, box.cols), space});
  device().compute().transfer(host, segments.back().values);
  device().synchronize();
}

void Shares::overwrite() {
  for (const Segment& segment : segments) {
    std::vector<float> zeros(segment.box.size());
    const Box& box = segment.box;
    device().compute().transfer(Tensor::over(zeros.data(), DType::fp32, box.rows, box.cols),
                                segment.values);
    device().synchronize();
  }
}

std::vector<NamedTensor> small_tensors() {
  return {{"model/embed.weight", {259, 24}},
          {"model/head.bias", {2}},
          {"model/stack", {5, 7, 131}},
          {"optimizer/exp_avg/embed.weight", {259, 24}},
          {"optimizer/exp_avg_sq/norm", {4099}}};
}

CheckpointState state_at(int64_t step) {
  using namespace std::string_literals;
  return {.step = step,
          .updates = step / 2,
          .tokens = step << 33,
          .loss_scale = 512,
          .good_steps = 7,
          .data_position = R"({"web": 12})",
          .config = R"({"model_type": "llama"})",
          .side_files = {{"tokenizer.model", "\0\xff\n"s},
                         {"additional_chat_templates/tools.jinja", "{{ x }}"},
                         {"merges.txt", ""}},
          .deck = "[train]\nsteps = 9\n",
          .settings = {{"optimizer.lr", "0.001"}, {"data.eos", ""}, {"data.train a/\xe9", "3"}}};
}

int64_t wrong_values(TensorSource& source, int64_t step) {
  int64_t wrong = 0;
  for (const NamedTensor& tensor : source.tensors()) {
    const int64_t cols = tensor.cols();
    std::vector<float> values(tensor.size(), -1);
    source.read(tensor.name, {0, 0, tensor.rows(), cols},
                Tensor::over(values.data(), DType::fp32, tensor.rows(), cols));
    for (int64_t at = 0; at < tensor.size(); ++at) {
      wrong += values[at] != known_value(tensor, at / cols, at % cols, step);
    }
  }
  return wrong;
}

TestRun::TestRun(const std::string& name) {
  if (world().rank() == 0) temporary_.emplace();
  dir = fs::path(world().broadcast(temporary_ ? temporary_->path() : "")) / name;
  lock.emplace(world(), dir);
}

TestRun::~TestRun() {
  lock.reset();
  world().barrier();
}

void TestRun::save(int64_t step, bool keep_for_good) {
  CheckpointWriter writer(world(), device(), *lock, options, small_tensors());
  const Shares shares(small_tensors(), step, step, world().size());
  writer.save(state_at(step), shares.segments, keep_for_good);
  writer.finish();
}

std::shared_ptr<Checkpoint> TestRun::resume() {
  return find_resume_point(world(), *lock,
                           [&](const std::string& text) { warnings.push_back(text); });
}

std::vector<std::string> TestRun::entries() const {
  world().barrier();
  std::vector<std::string> names;
  for (const auto& entry : fs::directory_iterator(dir / "checkpoints")) {
    names.push_back(entry.path().filename());
  }
  std::sort(names.begin(), names.end());
  world().barrier();
  return names;
}

std::string bytes_in(const fs::path& file) {
  std::ostringstream bytes;
  bytes << std::ifstream(file, std::ios::binary).rdbuf();
  return bytes.str();
}

void flip_byte(const fs::path& file, int64_t offset) {
  std::fstream stream(file, std::ios::binary | std::ios::in | std::ios::out);
  const int byte = stream.seekg(offset).get();
  stream.seekp(offset).put(static_cast<char>(byte ^ 2));
}

}  // namespace weft::testing

int main(int argc, char** argv) {
  weft::World world;
  world.set_timeout(std::chrono::seconds(60));
  weft::Device device({.node_rank = world.node_rank(), .node_ranks = world.node_size()});
  weft::testing::the_world = &world;
  weft::testing::the_device = &device;
  return run_test_cases(argc, argv);
}
