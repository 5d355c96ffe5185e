weft_library(train COLD PUBLIC weft_deck weft_engine PRIVATE ZLIB::ZLIB)
