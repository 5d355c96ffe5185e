weft_library(memory
  SOURCES chunk.cpp chunk_plan.cpp chunk_store.cpp fillers.cpp parameter.cpp
  PUBLIC weft_parallel weft_kernels)
