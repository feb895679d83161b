// Sends the runtime calls of the Python package cuda.bindings, and so those of CuPy, to the
// simulated device.
//
// That package links the CUDA runtime statically and has no symbol table, so its code cannot be
// redirected as NCCL's is. But Cython modules reach it through a table of capsules, which each of
// them reads right after it has called PyImport_ImportModule. So that function is wrapped, and the
// wrapper points the capsules at our entry points. Nothing happens in a process without Python.
#include <dlfcn.h>
#include <sys/types.h>

#include <string>

#include "redirect.h"

namespace simulator {
namespace {

constexpr std::string_view kRuntimeModule = "cuda.bindings.cyruntime";

struct Object;  // A PyObject.

Object* (*realImportModule)(const char*) = nullptr;

// Calls a function of Python's stable ABI, which this library does not link. Needs the GIL.
template <typename Result, typename... Arguments>
Result python(const char* name, Arguments... arguments) {
  return reinterpret_cast<Result (*)(Arguments...)>(dlsym(RTLD_DEFAULT, name))(arguments...);
}

// A borrowed reference, or null.
Object* item(Object* dictionary, const char* key) {
  return python<Object*>("PyDict_GetItemString", dictionary, key);
}

Object* global(Object* module, const char* name) {
  return item(python<Object*>("PyModule_GetDict", module), name);
}

const char* text(Object* string) {
  return python<const char*>("PyUnicode_AsUTF8AndSize", string, static_cast<ssize_t*>(nullptr));
}

// The package's version is that of the CUDA headers that it was built with.
bool isBuiltForCuda12() {
  Object* package = item(python<Object*>("PyImport_GetModuleDict"), "cuda.bindings");
  Object* version = package ? global(package, "__version__") : nullptr;
  return version && startsWith(text(version), "12.");
}

// CUDA 12's headers make a name stand for its "_v2", where there is one.
void* replacementFor(const std::string& name, bool cuda12) {
  void* revised = cuda12 ? entryPoint((name + "_v2").c_str()) : nullptr;
  return revised ? revised : runtimeFunction(name);
}

void redirectCapsules(Object* table) {
  bool cuda12 = isBuiltForCuda12();
  ssize_t position = 0;
  Object* name = nullptr;
  Object* capsule = nullptr;
  while (python<int>("PyDict_Next", table, &position, &name, &capsule)) {
    // A capsule's name is its function's signature. One that returns no error needs no device.
    const char* signature = python<const char*>("PyCapsule_GetName", capsule);
    if (!startsWith(signature, "cudaError_t (")) continue;
    if (void* replacement = replacementFor(text(name), cuda12)) {
      python<int>("PyCapsule_SetPointer", capsule, replacement);
    }
  }
}

Object* importModule(const char* name) {
  Object* module = realImportModule(name);
  if (!module || name != kRuntimeModule) return module;
  // In a circular import the table is not there yet. The next importer comes here again.
  if (Object* table = global(module, "__pyx_capi__")) redirectCapsules(table);
  return module;
}

__attribute__((constructor)) void start() {
  void* real = wrapExport("PyImport_ImportModule", reinterpret_cast<void*>(importModule));
  realImportModule = reinterpret_cast<decltype(realImportModule)>(real);
}

}  // namespace
}  // namespace simulator
