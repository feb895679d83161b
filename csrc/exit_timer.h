// Bounds the end of the process from a native thread, so that it works without the GIL.
// All of it is per process: the child of a fork starts with nothing armed.
#pragma once

namespace teardown {

// A negative code stands for death by that signal, as in Python's subprocess.

// Ends the process with `code` in `seconds`, unless it has ended by then. The earliest deadline and
// the latest code hold. Once exit() has been entered, the status given to it replaces `code`.
void armExitTimer(double seconds, int code);

// Makes an armed timer wait at least `seconds` from now.
void postponeExitTimer(double seconds);

// From now on a process that would exit with 0 exits with `code`.
void failExit(int code);

// From now on a SIGTERM that would kill the process makes it exit with 1, just as promptly.
void exit1OnSigterm();

// Ends the process now, after a brief try at printing `why`, if that is not null, and flushing.
[[noreturn]] void endProcess(int code, const char* why);

bool hasHandler(int number);

// Wraps the handler of the signal `number` that is installed now, which still runs. Installing a
// handler undoes this. One that calls the handler before it must never be wrapped in turn.
void watchSignal(int number);

// Unless acknowledgeSignal() comes first, the process ends `seconds` after a watched signal. With
// `killsChildren`, the child of a fork dies of the signal instead.
void limitSignal(int number, double seconds, bool killsChildren);
// Seconds since the signal, or a negative number if none came.
double signalAge(int number);
// A watched signal that has come and that the program does not handle, or 0.
int fatalSignal();
void acknowledgeSignal(int number);
void forgetSignal(int number);

// For a helper process: it exits with 0 if `owner` sends this signal, and ignores any other sender.
void obeyOnly(int owner, int number);

}  // namespace teardown
