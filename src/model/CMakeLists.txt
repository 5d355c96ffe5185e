add_subdirectory(families)

weft_library(model
  SOURCES block.cpp context_attention.cpp cuts.cpp embedding.cpp head.cpp linear.cpp mlp.cpp
          model.cpp norm_layer.cpp partition.cpp projections.cpp self_attention.cpp
          sequence_parallel.cpp
  PUBLIC weft_families weft_memory)
