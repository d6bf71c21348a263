# SPDX-License-Identifier: Apache-2.0
add_compile_options(-Wno-missing-field-initializers)
include_directories(${PROJECT_SOURCE_DIR}/src)

# Tests link this for softnic.h.
add_library(softnic_control STATIC socket.c)
target_include_directories(softnic_control PUBLIC .)

file(GLOB sources CONFIGURE_DEPENDS fabric/*.c)
add_executable(softnic ${sources})
target_link_libraries(softnic PRIVATE softnic_control)

# stand_in(NAME SOURCE...) builds softnic-lib/libNAME.so.1.
function(stand_in name)
  set(map ${CMAKE_CURRENT_SOURCE_DIR}/lib/${name}.map)
  add_library(softnic_${name} SHARED ${ARGN})
  target_link_libraries(softnic_${name} PRIVATE softnic_control Threads::Threads ${CMAKE_DL_LIBS})
  target_link_options(softnic_${name} PRIVATE LINKER:--version-script=${map},-Bsymbolic)
  set_target_properties(softnic_${name} PROPERTIES OUTPUT_NAME ${name} SOVERSION 1
                        C_VISIBILITY_PRESET default LINK_DEPENDS ${map}
                        LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/softnic-lib)
  add_dependencies(softnic softnic_${name})
endfunction()
add_library(softnic_verbs OBJECT lib/cuda.c lib/device.c lib/discard.c lib/events.c lib/memory.c
            lib/names.c lib/post.c lib/query.c lib/queues.c)
target_include_directories(softnic_verbs PRIVATE .)
set_target_properties(softnic_verbs PROPERTIES C_VISIBILITY_PRESET default
                      POSITION_INDEPENDENT_CODE ON)
stand_in(ibverbs $<TARGET_OBJECTS:softnic_verbs>)
stand_in(rdmacm lib/rdmacm.c)
stand_in(mlx5 lib/mlx5.c)
target_link_libraries(softnic_mlx5 PRIVATE softnic_ibverbs)
file(GLOB sources CONFIGURE_DEPENDS ofi/*.c)
stand_in(fabric ${sources} $<TARGET_OBJECTS:softnic_verbs>)
set_target_properties(softnic_fabric PROPERTIES
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/softnic-lib/ofi)

add_library(softnic_mock_cuda MODULE self/mock_cuda.c)
target_link_options(softnic_mock_cuda PRIVATE LINKER:-soname,libcuda.so.1)
set_target_properties(softnic_mock_cuda PROPERTIES C_VISIBILITY_PRESET default
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/softnic-lib)
add_executable(trl-softnic self/bench.c self/devices.c self/landing.c self/misuse.c self/transport.c)
target_link_libraries(trl-softnic PRIVATE test_harness softnic_control softnic_ibverbs softnic_mlx5
                      softnic_rdmacm ${CMAKE_DL_LIBS})
add_dependencies(trl-softnic softnic softnic_mock_cuda)
file(GLOB sources CONFIGURE_DEPENDS self/ofi/*.c)
add_executable(trl-softnic-ofi ${sources})
target_link_libraries(trl-softnic-ofi PRIVATE test_harness softnic_control softnic_fabric
                      softnic_ibverbs ${CMAKE_DL_LIBS})
add_dependencies(trl-softnic-ofi softnic softnic_mock_cuda)

# softnic_test(NAME OPTION... -- COMMAND...) puts each process on a host of its own.
function(softnic_test name)
  add_test(NAME softnic.${name} COMMAND softnic ${ARGN})
  set_tests_properties(softnic.${name} PROPERTIES LABELS softnic SKIP_RETURN_CODE 77
                       ENVIRONMENT SOFTNIC_HOST=pid)
endfunction()

# softnic_conformance(PROFILE DEVICE OPTION...) and softnic_faults(PROFILE DEVICE FILTER OPTION...)
set(on_verbs --rails verbs --require --scale tiny)
function(softnic_conformance profile device)
  softnic_test(${profile}.${device} --profile ${profile} ${ARGN} --
               $<TARGET_FILE:trl-conformance> ${on_verbs} --device ${device})
endfunction()
function(softnic_faults profile device filter)
  # The cases that are left out choose their own rails.
  softnic_test(faults.${profile}.${device} --profile ${profile} ${ARGN} --
               $<TARGET_FILE:trl-faults> ${on_verbs} --device ${device} --filter ${filter}
               --skip "failover_*,health_*,listener_*,*_cut_off,*_relay")
endfunction()

if(TRL_SANITIZE MATCHES thread)
  softnic_conformance(mlx5-roce cpu)
elseif(TRL_SANITIZE)
  softnic_test(self --nics 2 --nics 2,profile=mlx5-ib,gbps=800,data_direct=1
               --nics 1,profile=bnxt_re --nics 1,profile=irdma --nics 1,ports=255,switchdev=1,foreign=2
               -- $<TARGET_FILE:trl-softnic> --rails tcp --require)
  set(own_ofi $<TARGET_FILE:trl-softnic-ofi> --rails tcp --require)
  softnic_test(self.ofi --nics 1,profile=efa --nics 1,profile=cxi -- ${own_ofi} --skip "machine_*")
  set(own softnic.self softnic.self.ofi)
  foreach(machine p4d p5 p5en p6-b200 g5 slingshot)
    softnic_test(self.${machine} --profile ${machine} -- ${own_ofi} --filter "machine_*")
    list(APPEND own softnic.self.${machine})
  endforeach()
  # Their cases leave their objects for the fabric to clean up.
  set_tests_properties(${own} PROPERTIES ENVIRONMENT ASAN_OPTIONS=detect_leaks=0)
  softnic_conformance(mlx5-ib emulated --nics 2 --gpu_flush 1)
else()
  foreach(profile mlx5-roce mlx5-ib)
    softnic_test(pingpong.${profile} --network --profile ${profile} --
                 ${CMAKE_CURRENT_SOURCE_DIR}/self/pingpong $<TARGET_FILE:softnic>)
  endforeach()
  set(fi_pingpong ${CMAKE_CURRENT_SOURCE_DIR}/self/fi_pingpong $<TARGET_FILE:softnic>)
  # fi_pingpong does not try its last message again after FI_EAGAIN.
  softnic_test(pingpong.p5 --network --profile p5 --again 0 -- ${fi_pingpong} efa)
  softnic_test(nccl --profile mlx5-ib -- ${PROJECT_SOURCE_DIR}/tests/gpu/nccl_on_softnic.py
               $<TARGET_FILE:softnic>)
  softnic_faults(mlx5-roce cpu "*")
  softnic_faults(mlx5-ib emulated "revoke_*,deadline_*" --nics 2)
  foreach(profile bnxt_re irdma)
    softnic_conformance(${profile} cpu)
    softnic_faults(${profile} cpu "revoke_*,restart_*")
  endforeach()
endif()
