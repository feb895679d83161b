// Starts a process that acts for this rank while one of its threads keeps the GIL, as a compiled
// kernel's launcher does on a full queue. _deputy/main.py is that process.
//
// A native thread starts it only when Python has something to do and cannot, answers its questions,
// and dismisses it once Python runs again. The child of a fork has none.
#pragma once

#include <string>
#include <vector>

namespace teardown {

struct Brief {
  std::vector<std::string> command;
  std::string text;     // What the deputy needs to know.
  int statusSocket;     // It inherits this. Python has something to do if this is readable,
  int storeSocket;      // or this is,
  bool hasFailed;       // or the job has failed,
  double longestStall;  // or nothing has moved for this long.
};

// Says that Python is running, and will call again within `seconds`.
void briefDeputy(const Brief& brief, double seconds);
// Whether the rank has hooks or saves, which the deputy must give their time.
void noteSaves(bool hasSaves);
// Dismisses the deputy, and starts none before the next brief.
void withdrawBrief();

}  // namespace teardown
