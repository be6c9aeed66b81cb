# `add_kernels(target)` gives a target the kernels of every instruction set, and the code that picks and runs them.
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(SOURCES ${CMAKE_CURRENT_LIST_DIR})

find_package(Threads REQUIRED)
include(CheckCXXCompilerFlag)

# One source, compiled once per instruction set. Contraction stays off, so that a sum rounds
# the same way in every tile shape.
function(add_instruction_set name)
  add_library(${name} OBJECT ${SOURCES}/instruction_set.cpp)
  target_compile_definitions(${name} PRIVATE SPECDEC_ISA=${name})
  target_compile_options(${name} PRIVATE -O3 -Wall -Wextra -ffp-contract=off -fno-math-errno ${ARGN})
  target_sources(${target} PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

function(add_kernels target)
  target_sources(${target} PRIVATE ${SOURCES}/dispatch.cpp ${SOURCES}/runtime.cpp)
  target_include_directories(${target} PRIVATE ${SOURCES})
  target_compile_options(${target} PRIVATE -ffp-contract=off)
  target_link_libraries(${target} PRIVATE Threads::Threads)

  # On Arm, GCC hoists a tile's loads until its sums spill, and copies small structs through the stack.
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64" AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    set(TUNING -fno-schedule-insns --param=sra-max-scalarization-size-Ospeed=256)
  endif()

  # Oldest first: of an inline function that several objects hold, the linker keeps the first copy.
  add_instruction_set(portable ${TUNING})
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    set(AVX2 -mavx2 -mfma -mf16c)
    set(AVX512 ${AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
    add_instruction_set(avx2 ${AVX2})
    add_instruction_set(avx512_no_vnni ${AVX512})
    add_instruction_set(avx512 ${AVX512} -mavx512vnni)
    add_instruction_set(avx512_bf16 ${AVX512} -mavx512vnni -mavx512bf16)

    check_cxx_compiler_flag(-mamx-bf16 KNOWS_AMX)  # GCC does from version 11
    if(KNOWS_AMX AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
      add_instruction_set(amx ${AVX512} -mavx512vnni -mavx512bf16 -mamx-tile -mamx-bf16)
      target_compile_definitions(${target} PRIVATE SPECDEC_HAS_AMX)
    endif()
  elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
    add_instruction_set(neon_dotprod ${TUNING} -march=armv8.2-a+dotprod)
    add_instruction_set(neon_i8mm ${TUNING} -march=armv8.2-a+dotprod+i8mm)
    add_instruction_set(neon_bf16 ${TUNING} -march=armv8.2-a+dotprod+i8mm+bf16)
  endif()
endfunction()
