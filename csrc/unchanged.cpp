#include "unchanged.h"

#include <time.h>

#include <utility>
#include <vector>

namespace py = pybind11;

namespace teardown {
namespace {

// This clock is a few milliseconds coarse, and several times cheaper than the others.
double now() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
  return time.tv_sec + time.tv_nsec * 1e-9;
}

struct Answer {
  py::object value;
  double expires;
  std::vector<std::pair<uintptr_t, uint64_t>> words;
  py::dict table;
  size_t size;

  bool holds() const {
    if (now() >= expires || table.size() != size) return false;
    for (auto [address, word] : words) {
      auto* place = reinterpret_cast<const uint64_t*>(address);
      if (__atomic_load_n(place, __ATOMIC_ACQUIRE) != word) return false;
    }
    return true;
  }
};

// Through Python's own interface, since pybind11's dispatch would take longer than all the rest.
PyObject* give(PyObject* capsule, PyObject*) {
  auto* answer = static_cast<const Answer*>(PyCapsule_GetPointer(capsule, nullptr));
  return Py_NewRef(answer->holds() ? answer->value.ptr() : Py_None);
}

PyMethodDef giveMethod = {"answer", give, METH_NOARGS, nullptr};

}  // namespace

py::object whileUnchanged(py::object answer, double seconds,
                          const std::map<uintptr_t, uint64_t>& words, py::dict table) {
  auto* kept =
      new Answer{answer, now() + seconds, {words.begin(), words.end()}, table, table.size()};
  py::capsule owner(kept, [](void* pointer) { delete static_cast<Answer*>(pointer); });
  return py::reinterpret_steal<py::object>(PyCFunction_New(&giveMethod, owner.ptr()));
}

}  // namespace teardown
