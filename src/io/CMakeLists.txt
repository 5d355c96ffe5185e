weft_library(io
  PUBLIC nlohmann_json::nlohmann_json weft::utf8proc
  PRIVATE simdjson::simdjson ZLIB::ZLIB weft::RapidJSON weft::xxHash weft::zstd)
