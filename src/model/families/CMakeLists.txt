weft_library(families
  SOURCES edits.cpp families.cpp fields.cpp gpt2.cpp llama.cpp rotary.cpp ../inventory.cpp
  PUBLIC nlohmann_json::nlohmann_json)
