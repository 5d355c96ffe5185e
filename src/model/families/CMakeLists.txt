weft_library(families
  SOURCES bert.cpp edits.cpp experts.cpp families.cpp fields.cpp gpt2.cpp llama.cpp rotary.cpp
          spelling.cpp tasks.cpp with_experts.cpp ../inventory.cpp
  PUBLIC nlohmann_json::nlohmann_json)
