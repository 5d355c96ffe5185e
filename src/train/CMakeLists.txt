# These four need no model, so their tests link little.
weft_library(settings
  SOURCES deck/key_types.cpp deck/keys.cpp deck/settings.cpp deck/values.cpp
  PUBLIC weft_data weft_kernels)
weft_library(metrics
  SOURCES output/event_file.cpp output/metrics.cpp output/output_file.cpp output/progress.cpp
          output/step_profile.cpp
  PUBLIC weft_kernels
  PRIVATE weft_data nlohmann_json::nlohmann_json)
weft_library(schedule SOURCES schedule.cpp schedule_simulator.cpp)
weft_library(stopping SOURCES stopping.cpp)

# One rank's passes, without a deck or files.
weft_library(engine
  SOURCES batch_ids.cpp engine.cpp executor.cpp
  PUBLIC weft_model weft_schedule)

# train, eval and verify, each of which starts by planning its memory.
weft_library(train
  SOURCES evaluation.cpp run_saver.cpp run_start.cpp saved_state.cpp setup.cpp step.cpp
          training.cpp training_loop.cpp validation.cpp verification.cpp
          output/summary.cpp plan/memory_limits.cpp plan/memory_plan.cpp
  PUBLIC weft_checkpoint weft_data weft_engine weft_hub weft_metrics weft_optim weft_settings
         weft_stopping
  PRIVATE nlohmann_json::nlohmann_json ZLIB::ZLIB)

# The rest of `weft plan`.
weft_library(plan
  SOURCES plan/choices.cpp plan/job.cpp plan/job_plan.cpp plan/machine.cpp plan/plan_json.cpp
          plan/plan_text.cpp plan/rates.cpp plan/screening.cpp plan/search.cpp plan/speed.cpp
          plan/straddling.cpp plan/timeline.cpp
  PUBLIC weft_train
  PRIVATE nlohmann_json::nlohmann_json)
