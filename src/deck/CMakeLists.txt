weft_library(deck PUBLIC weft_data weft_optim)
