weft_library(families
  SOURCES edits.cpp experts.cpp families.cpp fields.cpp gpt2.cpp llama.cpp rotary.cpp
          with_experts.cpp ../inventory.cpp
  PUBLIC nlohmann_json::nlohmann_json)
