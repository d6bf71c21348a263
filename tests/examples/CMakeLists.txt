# SPDX-License-Identifier: Apache-2.0
foreach(example parameter_server prefill)
  add_executable(${example} ${PROJECT_SOURCE_DIR}/examples/${example}.c)
  target_link_libraries(${example} PRIVATE tensorrail Threads::Threads)
endforeach()

# example(PROGRAM RAIL [ARGUMENT])
function(example program rail)
  string(JOIN "." name example ${program} ${rail} ${ARGN})
  add_test(NAME ${name}
           COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/${program} $<TARGET_FILE:${program}> ${ARGN})
  set_tests_properties(${name} PROPERTIES ENVIRONMENT TENSORRAIL_RAILS=${rail} TIMEOUT 120)
endfunction()

foreach(rail shm tcp)
  example(parameter_server ${rail})
  example(prefill ${rail} cpu)
  example(prefill ${rail} emulated)
endforeach()
