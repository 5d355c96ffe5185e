weft_library(tokenizer PUBLIC weft_io PRIVATE weft::PCRE2)

# The Python that runs chat templates is compiled in, so that the executable needs no other file.
foreach(module chat_start chat_sandbox chat_messages chat_turns chat_worker)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS chat/${module}.py)
  file(READ chat/${module}.py ${module})
endforeach()
configure_file(chat/sources.h.in chat_sources.h @ONLY)
target_include_directories(weft_tokenizer PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
