#include "train/restore.h"

#include "engine/saved_state.h"
#include "memory/fillers.h"
#include "optim/optimizer.h"

namespace weft {

void restore(World& world, TensorSource& tensors, const CheckpointState& saved,
             const Settings& settings, Engine& engine, Optimizer& optimizer,
             TrainingStream& stream) {
  // The last step's update may still be running.
  engine.device().synchronize();
  world.agree([&] {
    stream.restore(saved.data_position);
    engine.store().fill(Field::master,
                        source_filler(engine.device().compute(), tensors, weights_prefix));
    // Two optimizers may give one name to different quantities.
    const bool is_same = saved.settings.at("optimizer.name") == settings.optimizer.name;
    const bool has_moments = restore_moments(engine, is_same ? &tensors : nullptr);
    if (!has_moments) say(world, "        the optimizer has changed, so its moments start at 0");
    optimizer = Optimizer(settings.optimizer, settings.train.precision);
    optimizer.restore({has_moments ? saved.updates : 0, saved.loss_scale, saved.good_steps},
                      saved.settings.at(precision_key) == name_of(DType::fp16));
    if (const auto window = saved.records.find(spike_window_record);
        window != saved.records.end()) {
      optimizer.restore_spike_window(SpikeWindow::from_text(window->second));
    }
  });
  engine.store().share_weights();
}

}  // namespace weft
