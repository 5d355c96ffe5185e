weft_tests(mesh SOURCES arithmetic_test.cpp LIBRARIES weft_parallel)
weft_tests(parallel SOURCES ranks_test.cpp LIBRARIES weft_four_ranks OWN_MAIN RANKS 4)

add_executable(mishap mishap.cpp)
target_link_libraries(mishap PRIVATE weft_parallel)

# Of three ranks, `rank` meets with the mishap; the job must end with that status and message.
function(weft_mishap name rank status pattern)
  set(command ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG} 3 $<TARGET_FILE:mishap> ${name} ${rank})
  add_test(NAME watchdog-${name}-${rank}
           COMMAND ${CMAKE_COMMAND} "-DCOMMAND=${command}" -DSTATUS=${status} "-DPATTERN=${pattern}"
                   -P ${CMAKE_CURRENT_SOURCE_DIR}/expect_end.cmake)
  get_test_property(parallel ENVIRONMENT environment)
  set_tests_properties(watchdog-${name}-${rank} PROPERTIES ENVIRONMENT "${environment}")
endfunction()

weft_mishap(freeze 1 69 "no sign of life from rank 1 on host .* in all-reduce among ranks 0, 1, 2")
weft_mishap(freeze 0 69 "no sign of life from rank 0 on host")
weft_mishap(hang 1 69 "rank 1 on host [^ ]+ did not arrive .* in a barrier")
weft_mishap(work 1 0 "all ranks finished")
weft_mishap(error 2 1 "rank 2 on host [^ ]+ the disk is on fire")
weft_mishap(error-in-transfer 2 1 "rank 2 on host [^ ]+ the disk is on fire")
weft_mishap(error-in-agree 0 2 "rank 0 on host [^ ]+ the file is missing")
