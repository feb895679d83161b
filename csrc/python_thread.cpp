#include "python_thread.h"

#include <pthread.h>
#include <unistd.h>

#include <cstdlib>
#include <exception>
#include <thread>

#include "signal_mask.h"

namespace teardown {
namespace {

constexpr size_t kLongestName = 15;  // Linux refuses a longer one.

thread_local bool ours = false;
std::terminate_handler previousHandler = nullptr;

// Before 3.14, CPython calls pthread_exit in a thread that wants the GIL during finalization.
// That unwinds into the noexcept destructor of torch's GIL guard, and so ends up here.
[[noreturn]] void parkOrTerminate() {
  while (ours && !Py_IsInitialized()) pause();
  if (previousHandler) previousHandler();
  std::abort();
}

void run(const std::string& name, PyObject* callable) {
  ours = true;
  pthread_setname_np(pthread_self(), name.substr(0, kLongestName).c_str());
  if (!Py_IsInitialized()) return;
  PyGILState_STATE state = PyGILState_Ensure();
  PyObject* result = PyObject_CallNoArgs(callable);
  if (!result) PyErr_WriteUnraisable(callable);
  Py_XDECREF(result);
  Py_DECREF(callable);
  PyGILState_Release(state);
}

}  // namespace

void spawnPythonThread(const std::string& name, PyObject* callable) {
  SignalsBlocked blocked;
  std::thread(run, name, callable).detach();
  Py_INCREF(callable);  // In time, since the thread cannot go on without the GIL.
}

void parkPythonThreadsAtExit() {
  if (std::get_terminate() != parkOrTerminate)
    previousHandler = std::set_terminate(parkOrTerminate);
}

void makeExitRaiseInstances() {
#if PY_VERSION_HEX < 0x030C0000
  static PyMethodDef replacement;
  static _PyCFunctionFast original;
  PyObject* exit = PySys_GetObject("exit");
  if (original || !exit || !PyCFunction_Check(exit)) return;
  PyMethodDef*& method = reinterpret_cast<PyCFunctionObject*>(exit)->m_ml;
  if (method->ml_flags != METH_FASTCALL) return;
  _PyCFunctionFast normalizing = [](PyObject* self, PyObject* const* arguments, Py_ssize_t count) {
    PyObject* result = original(self, arguments, count);
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyErr_NormalizeException(&type, &value, &traceback);
    PyErr_Restore(type, value, traceback);
    return result;
  };
  replacement = *method;
  original = reinterpret_cast<_PyCFunctionFast>(reinterpret_cast<void (*)()>(method->ml_meth));
  replacement.ml_meth = reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(normalizing));
  method = &replacement;
#endif
}

}  // namespace teardown
