# SPDX-License-Identifier: Apache-2.0
trl_bench_program(bench-limit limit.c common.c)
target_link_libraries(bench-limit PRIVATE Threads::Threads)

trl_bench_program(bench-growth growth.c common.c)
target_link_libraries(bench-growth PRIVATE tensorrail)
