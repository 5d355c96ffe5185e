weft_library(generate
  SOURCES continuation.cpp generation.cpp sampler.cpp
  PUBLIC weft_checkpoint weft_data weft_engine weft_hub
  PRIVATE nlohmann_json::nlohmann_json)
