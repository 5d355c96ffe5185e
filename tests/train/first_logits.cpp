// first_logits DECK FILE: writes the first batch's logits as fp32 [sample, position, class], under
// any layout, for the Python tests to compare with PyTorch's.
#include <fstream>

#include "checkpoint/open_model.h"
#include "deck/deck.h"
#include "model/layers/shards.h"
#include "train/setup.h"

namespace weft {
namespace {

/// Writes each row that is not padding to its own offset in the file, which all ranks share.
void write_rows(const std::string& path, const Tensor& logits, const Engine& engine) {
  const EngineOptions& options = engine.options();
  const RowLayout rows(engine.mesh(), options.micro_batch, options.sequence_length);
  const int64_t first_class = vocabulary_shard(options.config, engine.mesh()).first;
  std::ofstream file(path, std::ios::binary | std::ios::in);
  file.exceptions(std::ios::failbit | std::ios::badbit);
  for (int64_t row = 0; row < logits.rows; ++row) {
    const int64_t position = rows.position(row % rows.all_rows);
    if (position < 0) continue;
    const int64_t sample = engine.mesh().data_rank() * options.samples_per_rank() +
                           row / rows.all_rows * rows.samples +
                           row % rows.all_rows / rows.sample_rows;
    const int64_t first =
        (sample * rows.length + position) * options.config.vocabulary + first_class;
    file.seekp(first * size_of(DType::fp32));
    file.write(reinterpret_cast<const char*>(logits.as<float>() + row * logits.stride),
               logits.cols * size_of(DType::fp32));
  }
  file.close();
}

void write_logits(World& world, const Settings& deck, const std::string& path) {
  world.agree([&] {
    if (world.rank() == 0) std::ofstream(path).close();
  });
  OpenModel model(open_model(deck.model.path), deck.model);
  const Settings settings = complete_settings(deck, model, world.size());
  const EngineOptions options = engine_options(settings, model.config);
  const std::unique_ptr<Device> opened = open_device(world, settings);
  Device& device = *opened;
  const std::unique_ptr<Network> network = make_network(world, device);
  Engine engine(options, world.rank(), device, *network);
  load_weights(engine, model);
  engine.store().share_weights();

  const Batch batch = TrainingStream(settings.data, batch_share(options, world.rank())).next();
  const RowLayout rows(engine.mesh(), options.micro_batch, options.sequence_length);
  const Buffer logits =
      device.compute().allocate(DType::fp32, options.micro_batches * rows.all_rows,
                                vocabulary_shard(model.config, engine.mesh()).count);
  engine.score(batch, logits);
  if (engine.mesh().stage() + 1 < options.layout.pipeline) return;
  std::vector<float> values(logits.size());
  const Tensor on_host = Tensor::over(values.data(), DType::fp32, logits.rows, logits.cols);
  device.compute().transfer(logits, on_host);
  device.synchronize();
  write_rows(path, on_host, engine);
}

}  // namespace
}  // namespace weft

int main(int argc, char** argv) {
  weft::World world;
  try {
    if (argc != 3) weft::refuse("usage: first_logits DECK FILE");
    weft::write_logits(world, weft::read_deck(argv[1], {}), argv[2]);
  } catch (const std::exception& error) {
    world.abort({weft::ExitCode::failed, error.what()});
  }
}
