weft_library(train PUBLIC weft_deck weft_engine PRIVATE ZLIB::ZLIB)
