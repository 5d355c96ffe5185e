weft_library(hub
  SOURCES band_reader.cpp config_text.cpp destination.cpp export.cpp fused_experts.cpp
          generation_config.cpp generation_ids.cpp model_files.cpp pickle.cpp reading.cpp
          safetensors.cpp side_files.cpp staging.cpp stored_tensor.cpp stored_weights.cpp
          strict_weights.cpp tensor_encoder.cpp tensor_matching.cpp torch_reader.cpp
          torch_writer.cpp upcycle.cpp weight_files.cpp whole_weights.cpp zip_reader.cpp
          zip_writer.cpp
  PUBLIC weft_data weft_families weft_kernels
  PRIVATE ZLIB::ZLIB weft::libzip)
