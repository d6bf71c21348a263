# SPDX-License-Identifier: Apache-2.0
set(TRL_BENCH_PEERS ${PROJECT_SOURCE_DIR}/build-peers CACHE PATH "Where the benchmarks' peers are")
set(ucx ${TRL_BENCH_PEERS}/ucx)
file(GLOB header CONFIGURE_DEPENDS ${ucx}/include/ucp/api/ucp.h)
if(header)
  trl_bench_program(bench-ucx ucx.c ../programs/common.c)
  target_include_directories(bench-ucx SYSTEM PRIVATE ${ucx}/include)
  target_link_libraries(bench-ucx PRIVATE ${ucx}/lib/libucp.so ${ucx}/lib/libucs.so)
endif()
