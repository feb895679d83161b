cmake_minimum_required(VERSION 3.18...3.31)
project(nccl_teardown LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
add_compile_options(-Wall -Wextra)

find_package(Threads REQUIRED)
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

# python_add_library, unlike pybind11_add_module, keeps the symbols that a stuck stack needs.
python_add_library(_core MODULE WITH_SOABI
  csrc/bindings.cpp csrc/communicator.cpp csrc/deputy.cpp csrc/device_api.cpp csrc/doorbell.cpp
  csrc/early_wake.cpp csrc/environment.cpp csrc/exit_timer.cpp csrc/flight_records.cpp
  csrc/import_table.cpp csrc/nccl_api.cpp csrc/own_sockets.cpp
  csrc/python_thread.cpp csrc/running_time.cpp csrc/stream_mark.cpp
  csrc/teardown.cpp csrc/thread_sample.cpp csrc/torch_backend.cpp csrc/unchanged.cpp
  csrc/watchdog.cpp csrc/work_mark.cpp)
set_target_properties(_core PROPERTIES CXX_VISIBILITY_PRESET hidden)
target_link_libraries(_core PRIVATE pybind11::headers Threads::Threads ${CMAKE_DL_LIBS})
install(TARGETS _core DESTINATION nccl_teardown)

# The simulated device takes the names of the driver's libraries. It is installed outside every
# search path, so only `nccl-teardown simulate` loads it.
set(simulator
  cuda_bindings device_comm driver faults hosts kernel link lookup machine math_libraries modules
  nccl_calls operation pace redirect resolver runtime_device runtime_work torch_kernels unmodelled)
list(TRANSFORM simulator REPLACE ".+" "csrc/simulator/\\0.cpp")
add_library(cuda SHARED ${simulator})
add_library(nvidia-ml SHARED csrc/simulator/nvml.cpp)
set_target_properties(cuda nvidia-ml PROPERTIES SUFFIX ".so.1")
target_link_options(cuda PRIVATE -Wl,-Bsymbolic)
target_link_libraries(cuda PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
install(TARGETS cuda nvidia-ml DESTINATION nccl_teardown/_simulated_device)
# For -lcuda, which older versions of Triton use. A wheel cannot hold a symbolic link.
file(WRITE ${CMAKE_BINARY_DIR}/libcuda.ld "INPUT(libcuda.so.1)\n")
install(FILES ${CMAKE_BINARY_DIR}/libcuda.ld RENAME libcuda.so
        DESTINATION nccl_teardown/_simulated_device)
