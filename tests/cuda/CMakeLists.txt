# SPDX-License-Identifier: Apache-2.0
add_library(stand_in_cuda SHARED driver.c kernels.c unsupported.c)
target_include_directories(stand_in_cuda PUBLIC ${PROJECT_SOURCE_DIR}/src)
target_compile_options(stand_in_cuda PRIVATE -Wno-missing-prototypes -Wno-unused-parameter)
target_link_libraries(stand_in_cuda PRIVATE Threads::Threads)
set_target_properties(stand_in_cuda PROPERTIES OUTPUT_NAME cuda SOVERSION 1
                      C_VISIBILITY_PRESET default
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/stand-in-cuda)

add_executable(trl-cuda copies.c nccl.c peers.c rdma.c ../nccl/net.c ../nccl/proxy.c)
target_include_directories(trl-cuda PRIVATE ../nccl ${PROJECT_SOURCE_DIR}/plugins/nccl)
target_compile_definitions(trl-cuda PRIVATE TOPOLOGY_FILE="${CMAKE_CURRENT_SOURCE_DIR}/two_bridges.xml")
target_link_libraries(trl-cuda PRIVATE test_harness stand_in_cuda softnic_control ${CMAKE_DL_LIBS})
add_dependencies(trl-cuda softnic nccl-net-tensorrail)

if(NOT TRL_SANITIZE MATCHES thread)
  add_test(NAME cuda.peers COMMAND trl-cuda --rails shm --filter peer_*,copies_*)
  add_test(NAME cuda.rdma COMMAND softnic --nics 4 -- $<TARGET_FILE:trl-cuda> --require
           --rails verbs --filter rdma_*)
  add_test(NAME cuda.data_direct COMMAND softnic --nics 2,data_direct=1 -- $<TARGET_FILE:trl-cuda>
           --require --rails verbs --filter data_direct_*)
  add_test(NAME cuda.nccl COMMAND softnic --nics 2 -- $<TARGET_FILE:trl-cuda> --require --rails verbs
           --filter nccl_*)
endif()
