// Detached threads that run Python code and can be abandoned.
#pragma once

#include <Python.h>

namespace teardown {

// Calls `callable()` on a new thread. The caller holds the GIL.
//
// Unlike threading.Thread it starts during atexit on every Python version, and it is harmless if
// it comes back from torch while the interpreter is finalizing. Throws std::system_error.
void spawnPythonThread(PyObject* callable);

// Call when the interpreter begins to exit, to put the second of those guarantees in force.
void parkPythonThreadsAtExit();

}  // namespace teardown
