// Keeps an answer that was slow to find for as long as nothing that it rests on has changed.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>
#include <map>

namespace teardown {

// Returns a Python function with no parameters, which costs less than one of torch's own getters.
// That gives `answer`, or None once `seconds` have passed, or `table` has another size, or one of
// the 64-bit `words` in memory has another value than the one that is given for its address.
//
// The size is checked first, so the words may belong to objects that `table` keeps alive.
pybind11::object whileUnchanged(pybind11::object answer, double seconds,
                                const std::map<uintptr_t, uint64_t>& words, pybind11::dict table);

}  // namespace teardown
