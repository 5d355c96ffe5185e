weft_library(engine PUBLIC weft_checkpoint weft_data weft_model weft_optim)
