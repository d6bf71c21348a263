# SPDX-License-Identifier: Apache-2.0
file(GLOB sources CONFIGURE_DEPENDS *.c)
add_executable(trl-nccl ${sources})
target_include_directories(trl-nccl PRIVATE ${PROJECT_SOURCE_DIR}/plugins/nccl) # for abi.h
target_link_libraries(trl-nccl PRIVATE test_harness ${CMAKE_DL_LIBS})
add_dependencies(trl-nccl nccl-net-tensorrail)

add_test(NAME nccl.tcp COMMAND trl-nccl --require --rails tcp --scale small --skip verbs_*)
