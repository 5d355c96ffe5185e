weft_library(io
  PUBLIC nlohmann_json::nlohmann_json
  PRIVATE ZLIB::ZLIB weft::xxHash weft::zstd)
