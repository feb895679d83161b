// Shows what another thread of this process is doing. It makes no CUDA call.
#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

namespace teardown {

// The library and the symbol of the thread's innermost native frames. It needs no GIL.
//
// The thread takes its own stack in a handler of SIGURG. A signal can cut a sleep or a write short,
// so the thread is asked only while it runs or waits on a futex. Otherwise, or if the program has a
// use for SIGURG, the answer is empty. It also writes its Python stack to the file `traceback`, as
// faulthandler would, where Python exports that function. Ask for that only while it runs no
// Python.
std::vector<std::pair<std::string, std::string>> nativeStack(int thread, int traceback = -1);

// Differs from the last answer if the main thread has run any Python since then.
uint64_t mainThreadSteps();

}  // namespace teardown
