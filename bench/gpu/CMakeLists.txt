# SPDX-License-Identifier: Apache-2.0
# The target bench-gpu needs nvcc and NCCL. NVCC_APPEND_FLAGS can tell nvcc where NCCL is.
add_custom_target(bench-gpu DEPENDS ${PROJECT_BINARY_DIR}/bench-gather ${PROJECT_BINARY_DIR}/bench-nccl)
add_dependencies(bench-gpu tensorrail_cli nccl-net-tensorrail)

function(cuda_program name)
  add_custom_command(OUTPUT ${PROJECT_BINARY_DIR}/bench-${name} DEPENDS ${name}.cu common.h VERBATIM
                     COMMAND nvcc -O2 -arch=all-major ${CMAKE_CURRENT_SOURCE_DIR}/${name}.cu ${ARGN}
                             -o ${PROJECT_BINARY_DIR}/bench-${name})
endfunction()

cuda_program(gather)
cuda_program(nccl -lnccl)
