# SPDX-License-Identifier: Apache-2.0
add_executable(trl-gpu app.c memory.c streams.c)
target_include_directories(trl-gpu PRIVATE ${PROJECT_SOURCE_DIR}/src) # the driver's declarations
target_link_libraries(trl-gpu PRIVATE test_harness ${CMAKE_DL_LIBS})
trl_embed_ptx(trl-gpu ${CMAKE_CURRENT_SOURCE_DIR} gated)

foreach(rail shm tcp)
  add_test(NAME gpu-${rail} COMMAND trl-gpu --rails ${rail})
  set_tests_properties(gpu-${rail} PROPERTIES SKIP_RETURN_CODE 77 RESOURCE_LOCK gpu)
endforeach()
