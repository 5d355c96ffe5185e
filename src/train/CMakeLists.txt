weft_library(settings
  SOURCES key_types.cpp keys.cpp settings.cpp values.cpp
  PUBLIC weft_data weft_kernels)

weft_library(metrics
  SOURCES event_file.cpp metrics.cpp output_file.cpp progress.cpp
  PRIVATE nlohmann_json::nlohmann_json)
weft_library(schedule SOURCES schedule.cpp schedule_simulator.cpp)
weft_library(stopping SOURCES stopping.cpp)

weft_library(engine
  SOURCES engine.cpp executor.cpp
  PUBLIC weft_model weft_schedule)

weft_library(train
  SOURCES evaluation.cpp memory_limits.cpp memory_plan.cpp run_start.cpp saved_state.cpp setup.cpp
          step.cpp summary.cpp training.cpp training_loop.cpp verification.cpp
  PUBLIC weft_checkpoint weft_data weft_engine weft_hub weft_metrics weft_optim weft_settings
         weft_stopping
  PRIVATE nlohmann_json::nlohmann_json ZLIB::ZLIB)
