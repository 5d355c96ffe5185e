// first_logits DECK PREFIX: each data-parallel rank writes the fp32 logits of its share of the
// first batch to PREFIX and its rank, for the Python tests to compare with PyTorch's.
#include <fstream>

#include "checkpoint/open_model.h"
#include "cli/deck.h"
#include "train/setup.h"

namespace weft {
namespace {

void write_logits(World& world, Settings settings, const std::string& prefix) {
  OpenModel model(open_model(settings.model.path), settings.model);
  complete_settings(settings, model, world.size());
  expect(settings.layout.data == world.size(), "data parallelism alone");
  const EngineOptions options = engine_options(settings, model.config);
  Device device(device_options(settings, world));
  const std::unique_ptr<Network> network = make_network(world, device);
  Engine engine(options, world.rank(), device, *network);
  load_weights(engine, model);
  engine.store().share_weights();

  const Batch batch = TrainingStream(settings.data, batch_share(options, world.rank())).next();
  const Buffer logits =
      device.compute().allocate(DType::fp32, batch.samples * batch.length, model.config.vocabulary);
  engine.score(batch, logits);
  std::string bytes(logits.bytes(), '\0');
  device.compute().transfer(logits,
                            Tensor::over(bytes.data(), DType::fp32, logits.rows, logits.cols));
  device.synchronize();
  std::ofstream(prefix + std::to_string(world.rank()), std::ios::binary) << bytes;
}

}  // namespace
}  // namespace weft

int main(int argc, char** argv) {
  weft::World world;
  try {
    if (argc != 3) weft::refuse("usage: first_logits DECK PREFIX");
    weft::write_logits(world, weft::read_deck(argv[1], {}), argv[2]);
  } catch (const std::exception& error) {
    world.abort({weft::ExitCode::failed, error.what()});
  }
}
