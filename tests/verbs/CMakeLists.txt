# SPDX-License-Identifier: Apache-2.0
add_executable(trl-verbs lab.c setup.c windows.c failover.c)
target_link_libraries(trl-verbs PRIVATE test_harness)

# boot(NAME CPUS PART...)
function(boot name cpus)
  add_test(NAME verbs.${name} COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/run ${PROJECT_BINARY_DIR} ${ARGN})
  set_tests_properties(verbs.${name} PROPERTIES LABELS verbs ENVIRONMENT RDMA_VM_CPUS=${cpus}
                       COST 1000 SKIP_RETURN_CODE 77 TIMEOUT 1800)
endfunction()

# The guest is slow, so only one build is tested in it, and two guests share the work. One emulated
# CPU costs the least, but races with the kernel's copying need two.
if(TRL_SANITIZE MATCHES address)
  boot(conformance 1 host device staged flush two_rails many_blocks many_ops check)
  boot(faults 2 info cases no_windows faults nccl ofi)
endif()
