# SPDX-License-Identifier: Apache-2.0
find_package(PkgConfig REQUIRED)
pkg_check_modules(cmocka REQUIRED cmocka)

# The suites find this copy beside them on a machine that has no cmocka.
file(REAL_PATH ${cmocka_LINK_LIBRARIES} cmocka_file)
file(COPY_FILE ${cmocka_file} ${PROJECT_BINARY_DIR}/libcmocka.so.0 ONLY_IF_DIFFERENT)

# A program is this library, which has main(), and files of CASEs.
file(GLOB sources CONFIGURE_DEPENDS harness/*.c)
add_library(test_harness OBJECT ${sources})
target_include_directories(test_harness PUBLIC harness PRIVATE ${cmocka_INCLUDE_DIRS})
target_link_libraries(test_harness PUBLIC tensorrail ${cmocka_LDFLAGS} Threads::Threads)

foreach(suite conformance api faults)
  file(GLOB sources CONFIGURE_DEPENDS ${suite}/*.c)
  add_executable(trl-${suite} ${sources})
  target_link_libraries(trl-${suite} PRIVATE test_harness)
endforeach()

# To forge tickets.
target_sources(trl-faults PRIVATE ${PROJECT_SOURCE_DIR}/src/base/hash.c)
target_include_directories(trl-faults PRIVATE ${PROJECT_SOURCE_DIR}/src)

# conformance(RAIL SCALE DEVICE PEER_DEVICE [SETTING])
function(conformance rail scale device peer_device)
  string(JOIN "." name ${rail} ${device}-${peer_device} ${ARGN})
  if(NOT name MATCHES cuda)
    set(require --require) # only a GPU may be absent
  endif()
  if(TRL_SANITIZE MATCHES thread)
    set(racy --skip private_after_a_failed_write,fenced_*) # their writes overlap on purpose
  endif()
  add_test(NAME ${name} COMMAND trl-conformance ${require} ${racy} --rails ${rail} --scale ${scale}
           --device ${device} --peer-device ${peer_device} --settings=${ARGN})
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77)
endfunction()

# faults(NAME RAIL SCALE DEVICE FILTER SKIP)
function(faults name rail scale device filter skip)
  if(NOT device MATCHES cuda)
    set(require --require)
  endif()
  add_test(NAME faults.${name} COMMAND trl-faults ${require} --rails ${rail} --scale ${scale}
           --device ${device} --filter ${filter} --skip=${skip})
  set_tests_properties(faults.${name} PROPERTIES SKIP_RETURN_CODE 77)
endfunction()
# These cases choose their own rails, and the last waits ten seconds, so each is run once.
set(own_rails "failover_*,health_*,*_cut_off")
set(once "${own_rails},*_relay,*_half_open_*")

if(TRL_SANITIZE MATCHES thread)
  faults(failover tcp tiny cpu "*_severed_*,revoke_by_*" "")
  add_test(NAME api COMMAND trl-api --scale tiny)
  conformance(tcp tiny cpu cpu)
  conformance(shm tiny emulated emulated)
elseif(TRL_SANITIZE)
  # Here, since the release build's objects hold no code until they are linked.
  add_test(NAME layers COMMAND ${PROJECT_SOURCE_DIR}/scripts/layers.py ${PROJECT_SOURCE_DIR}/src
           $<TARGET_OBJECTS:tensorrail_objects> COMMAND_EXPAND_LISTS)
  add_test(NAME layers.notices_breaks COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/layers/test_layers.py)
  add_test(NAME api COMMAND trl-api)
  foreach(rail shm tcp)
    conformance(${rail} small cpu cpu)
    conformance(${rail} small emulated emulated)
  endforeach()
  conformance(shm tiny cpu emulated)
  conformance(tcp tiny emulated cpu)
  faults(failover tcp small cpu "${own_rails}" "*_unequal_*")
  faults(tcp tcp small cpu "*" "${own_rails},*_half_open_*,peers_*")
  faults(shm shm small cpu "*" "${once},peers_*")
  faults(tcp.emulated tcp tiny emulated "checksum_*,revoke_at_*,deadline_of_one_*" "")
  faults(shm.emulated shm tiny emulated "checksum_*,revoke_at_*,deadline_of_one_*" "${once}")
  conformance(shm tiny cpu cpu shm_ptrace=0)
  conformance(shm tiny emulated emulated shm_device_ipc=0)
else()
  foreach(check exports reference dependencies pkg_config cmake c cxx relocation nccl)
    add_test(NAME package.${check}
             COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/package/check ${PROJECT_BINARY_DIR} ${check})
  endforeach()
  add_test(NAME abi.baseline COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/abi/abi.py ${PROJECT_BINARY_DIR})
  add_test(NAME abi.notices_breaks COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/abi/test_abi.py)
  # Only here does a process's size mean something.
  faults(tcp tcp full cpu "restart_100_*,peers_*,*_half_open_*,*_unequal_*" "")
  faults(shm shm full cpu "restart_100_*,peers_*,flat_*" "")
  faults(tcp.cuda tcp small cuda "checksum_*,revoke_at_*" "")
  faults(shm.cuda shm small cuda "checksum_*,revoke_at_*" "${once}")
  # The optimised build is what users run, and its timing meets other races.
  foreach(rail shm tcp)
    add_test(NAME ${rail}.over_4_gib COMMAND trl-conformance --require --rails ${rail} --scale huge
             --filter over_4_gib --timeout 600)
    set_tests_properties(${rail}.over_4_gib PROPERTIES RESOURCE_LOCK memory SKIP_RETURN_CODE 77)
    conformance(${rail} full cpu cpu)
    conformance(${rail} full cuda cuda)
    conformance(${rail} full cuda cpu)
    conformance(${rail} full cpu cuda)
  endforeach()
endif()
