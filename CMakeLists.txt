cmake_minimum_required(VERSION 3.20)
project(specdec LANGUAGES CXX)

include(specdec/kernels/cpu/csrc/kernels.cmake)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

# With nanobind's own code in a package apart, the module needs only the stable ABI, even on Python 3.11.
nanobind_add_module(_specdec_cpu BACKEND_MODULE nanobind_backend NOMINSIZE ${SOURCES}/module.cpp)
add_kernels(_specdec_cpu)
# Beside the package, not in it: it must still be found when a checkout shadows the installed package.
install(TARGETS _specdec_cpu LIBRARY DESTINATION .)
