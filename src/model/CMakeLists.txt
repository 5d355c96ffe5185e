add_subdirectory(families)

weft_library(model
  SOURCES block.cpp context_attention.cpp cuts.cpp dispatch.cpp embedding.cpp expert_pool.cpp
          experts.cpp head.cpp linear.cpp mixture_of_experts.cpp mlp.cpp model.cpp norm_layer.cpp operand.cpp
          partition.cpp projections.cpp router.cpp self_attention.cpp
          sequence_parallel.cpp
          classifier.cpp dense_layer.cpp kv_cache.cpp post_norm_block.cpp
  PUBLIC weft_families weft_memory)
