# Compiles the AVX-512 and AMX kernels for a processor that has only AVX2, into the library `host.so`.
cmake_minimum_required(VERSION 3.20)
project(avx512_host LANGUAGES CXX)

include(../../../specdec/kernels/cpu/csrc/kernels.cmake)
add_library(host SHARED host.cpp ${SOURCES}/runtime.cpp)
set_target_properties(host PROPERTIES PREFIX "" COMPILE_OPTIONS -O2)
include_directories(${SOURCES})

set(target host)
set(names avx512_no_vnni avx512 avx512_bf16 amx)
foreach(name ${names})
  list(FIND names ${name} age)
  add_instruction_set(${name} -O1 -mavx2 -mfma -mf16c -w -Wno-psabi -DAGE=${age} -include ${CMAKE_CURRENT_SOURCE_DIR}/intrinsics.h)
endforeach()
