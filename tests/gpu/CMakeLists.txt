# SPDX-License-Identifier: Apache-2.0
add_library(test_cuda_app OBJECT app.c)
target_include_directories(test_cuda_app PUBLIC ${PROJECT_SOURCE_DIR}/src) # the driver's declarations
target_link_libraries(test_cuda_app PUBLIC test_harness ${CMAKE_DL_LIBS})
trl_embed_ptx(test_cuda_app ${CMAKE_CURRENT_SOURCE_DIR} latched)

add_executable(trl-gpu copies.c memory.c services.c streams.c)
target_link_libraries(trl-gpu PRIVATE test_cuda_app test_harness)

foreach(rail shm tcp)
  add_test(NAME gpu-${rail} COMMAND trl-gpu --rails ${rail})
  set_tests_properties(gpu-${rail} PROPERTIES SKIP_RETURN_CODE 77 RESOURCE_LOCK gpu)
endforeach()

add_executable(trl-checksum checksum.c)
target_link_libraries(trl-checksum PRIVATE test_harness)
add_executable(trl-plans plans.c)
target_link_libraries(trl-plans PRIVATE test_harness)
add_executable(trl-insides sums.c)
target_link_libraries(trl-insides PRIVATE test_cuda_app test_harness tensorrail_objects)
get_target_property(lto tensorrail_objects INTERPROCEDURAL_OPTIMIZATION)
set_target_properties(trl-insides PROPERTIES INTERPROCEDURAL_OPTIMIZATION ${lto})

function(device_test name program)
  add_test(NAME ${name} COMMAND ${program} ${ARGN})
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77)
endfunction()

if(TRL_SANITIZE)
  set(device emulated)
  set(scale tiny)
else()
  set(device cuda)
  set(scale full)
endif()
device_test(plans.${device} trl-plans --rails shm --device ${device})
device_test(sums.cpu trl-insides --rails tcp --scale small)
device_test(sums.${device} trl-insides --rails tcp --scale ${scale} --device ${device})
foreach(rail shm tcp)
  device_test(checksum.${rail}.${device}-cpu trl-checksum --rails ${rail} --scale ${scale}
                --device ${device} --peer-device cpu)
  device_test(checksum.${rail}.cpu-${device} trl-checksum --rails ${rail} --scale ${scale}
                --device cpu --peer-device ${device})
endforeach()
