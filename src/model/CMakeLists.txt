add_subdirectory(families)

weft_library(model
  SOURCES block.cpp classifier.cpp context_attention.cpp cuts.cpp dense_layer.cpp dispatch.cpp
          embedding.cpp expert_pool.cpp experts.cpp head.cpp kv_cache.cpp layout_check.cpp
          linear.cpp mixture_of_experts.cpp mlp.cpp model.cpp norm_layer.cpp operand.cpp
          partition.cpp post_norm_block.cpp projections.cpp router.cpp self_attention.cpp
          sequence_parallel.cpp
  PUBLIC weft_families weft_memory)
