# SPDX-License-Identifier: Apache-2.0
# The program that times the core, with the real rails under it.
trl_bench_program(bench-verbs ../core/cost.c ../programs/common.c)
target_link_libraries(bench-verbs PRIVATE tensorrail)
if(TRL_TESTS)
  add_dependencies(bench-verbs softnic)
endif()
