weft_library(deck COLD PUBLIC weft_data weft_optim)
