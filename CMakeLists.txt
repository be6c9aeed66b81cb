cmake_minimum_required(VERSION 3.20)
project(specdec LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(SOURCES specdec/kernels/cpu/csrc)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

# With nanobind's own code in a package apart, the module needs only the stable ABI, even on Python 3.11.
nanobind_add_module(_specdec_cpu BACKEND_MODULE nanobind_backend NOMINSIZE
                    ${SOURCES}/module.cpp ${SOURCES}/dispatch.cpp ${SOURCES}/runtime.cpp)
target_compile_options(_specdec_cpu PRIVATE -ffp-contract=off)
target_link_libraries(_specdec_cpu PRIVATE Threads::Threads)
# Beside the package, not in it: it must still be found when a checkout shadows the installed package.
install(TARGETS _specdec_cpu LIBRARY DESTINATION .)

# One source, compiled once per instruction set. Contraction stays off, so that a sum rounds
# the same way in every tile shape.
function(add_instruction_set name)
  add_library(${name} OBJECT ${SOURCES}/instruction_set.cpp)
  target_compile_definitions(${name} PRIVATE SPECDEC_ISA=${name})
  target_compile_options(${name} PRIVATE -O3 -Wall -Wextra -ffp-contract=off -fno-math-errno ${ARGN})
  target_sources(_specdec_cpu PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

# Oldest first: of an inline function that several objects hold, the linker keeps the first copy.
add_instruction_set(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(AVX2 -mavx2 -mfma -mf16c)
  set(AVX512 ${AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_instruction_set(avx2 ${AVX2})
  add_instruction_set(avx512_no_vnni ${AVX512})
  add_instruction_set(avx512 ${AVX512} -mavx512vnni)
  add_instruction_set(avx512_bf16 ${AVX512} -mavx512vnni -mavx512bf16)

  include(CheckCXXCompilerFlag)
  check_cxx_compiler_flag(-mamx-bf16 KNOWS_AMX)  # GCC does from version 11
  if(KNOWS_AMX AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
    add_instruction_set(amx ${AVX512} -mavx512vnni -mavx512bf16 -mamx-tile -mamx-bf16)
    target_compile_definitions(_specdec_cpu PRIVATE SPECDEC_HAS_AMX)
  endif()
endif()
