// Detached threads that run Python code and can be abandoned.
#pragma once

#include <Python.h>

#include <string>

namespace teardown {

// Calls `callable()` on a new thread, which tools show as `name`. The caller holds the GIL.
//
// Unlike threading.Thread it starts during atexit on every Python version, and it is harmless if
// it comes back from torch while the interpreter is finalizing. Throws std::system_error.
void spawnPythonThread(const std::string& name, PyObject* callable);

// Call when the interpreter begins to exit, to put the second of those guarantees in force.
void parkPythonThreadsAtExit();

// Before 3.12, sys.exit may raise a bare code, which the interpreter reads with no exception
// object. This changes the function itself, since `sys.exit(main())` has looked it up long ago.
void makeExitRaiseInstances();

}  // namespace teardown
