cmake_minimum_required(VERSION 3.18)
project(kprof_trace LANGUAGES CXX)

option(KPROF_WERROR "Treat compiler warnings as errors" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS kprof_trace/_native/*.cpp)
# The operator recorder is built where it is used, against the torch that is installed there.
list(FILTER sources EXCLUDE REGEX "/_native/torch/[^/]*$")
list(FILTER sources EXCLUDE REGEX "/_native/sandbox/[^/]*$")
if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  list(FILTER sources EXCLUDE REGEX "/python_stacks.cpp$")
endif()
# NOMINSIZE keeps -O3: nanobind would otherwise optimise the scanning loops for size.
nanobind_add_module(_kprof_native NOMINSIZE NB_SUPPRESS_WARNINGS ${sources})
# As one unit the parsers' small functions are inlined across files, and nanobind's headers are compiled once.
set_target_properties(_kprof_native nanobind-static PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
set_source_files_properties(kprof_trace/_native/sampling/python_stacks.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_include_directories(_kprof_native PRIVATE kprof_trace/_native)
target_link_libraries(_kprof_native PRIVATE Threads::Threads)
target_compile_options(_kprof_native PRIVATE -Wall -Wextra $<$<BOOL:${KPROF_WERROR}>:-Werror>)

install(TARGETS _kprof_native LIBRARY DESTINATION .)

# The trials of `kprof tune` preload this, so it must not bring a C++ runtime into their processes.
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  file(GLOB sandbox_sources CONFIGURE_DEPENDS kprof_trace/_native/sandbox/*.cpp)
  add_library(_kprof_sandbox MODULE ${sandbox_sources})
  set_target_properties(_kprof_sandbox PROPERTIES PREFIX "" CXX_VISIBILITY_PRESET hidden)
  target_compile_options(_kprof_sandbox PRIVATE -O2 -fno-exceptions -fno-rtti -fno-threadsafe-statics
                         -Wall -Wextra $<$<BOOL:${KPROF_WERROR}>:-Werror>)
  target_link_options(_kprof_sandbox PRIVATE -Wl,--as-needed)
  target_link_libraries(_kprof_sandbox PRIVATE ${CMAKE_DL_LIBS})
  install(TARGETS _kprof_sandbox LIBRARY DESTINATION .)
endif()
