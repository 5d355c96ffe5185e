weft_library(io EXCEPT tables/
  PUBLIC nlohmann_json::nlohmann_json weft::utf8proc
  PRIVATE simdjson::simdjson ZLIB::ZLIB weft::RapidJSON weft::xxHash weft::zstd)

if(WEFT_ARROW)
  file(GLOB table_sources CONFIGURE_DEPENDS tables/*.cpp)
  add_executable(weft-tables ${table_sources})
  set_target_properties(weft-tables PROPERTIES UNITY_BUILD ${WEFT_UNITY})
  target_compile_options(weft-tables PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
  target_link_libraries(weft-tables PRIVATE weft_io weft::Arrow Threads::Threads)
  install(TARGETS weft-tables)
endif()
