weft_library(settings
  SOURCES key_types.cpp keys.cpp settings.cpp values.cpp
  PUBLIC weft_data weft_kernels)

weft_library(metrics
  SOURCES event_file.cpp metrics.cpp output_file.cpp progress.cpp
  PRIVATE nlohmann_json::nlohmann_json)
weft_library(schedule SOURCES schedule.cpp schedule_simulator.cpp)
weft_library(stopping SOURCES stopping.cpp)
