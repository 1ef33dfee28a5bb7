// Lets a thread hear of a signal while the main thread is stuck in native code.
//
// Python runs its handlers on the main thread only, and its one wake-up descriptor belongs to
// asyncio. A tap goes in front of the installed handler: it writes the signal's number to a pipe
// and then calls that handler.
#include <signal.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <chrono>
#include <thread>

#include "python.h"

namespace kprof {
namespace {

struct sigaction tapped[NSIG];
std::atomic<int> pipe_end = -1;
std::atomic<bool> fatal[NSIG];  // the signal would have ended the process, had we not caught it
std::atomic<uint64_t> answered = 0;

void tap(int number, siginfo_t*, void*) {
  const int saved_errno = errno;
  const auto byte = static_cast<char>(number);
  if (const int descriptor = pipe_end; descriptor >= 0) {
    [[maybe_unused]] const ssize_t written = write(descriptor, &byte, 1);
  }
  errno = saved_errno;
  tapped[number].sa_handler(number);
}

struct sigaction installed(int number) {
  struct sigaction action;
  require(number > 0 && number < NSIG && !sigaction(number, nullptr, &action), "no such signal");
  return action;
}

// Python's signal module would refuse to do this off the main thread.
void die_of(int number) {
  signal(number, SIG_DFL);
  kill(getpid(), number);
}

// Native code that holds the GIL stops every Python thread, and must not make the job unkillable.
void die_unless_answered(int number, uint64_t answers) {
  constexpr std::string_view kMessage = "kprof_trace: native code holds the GIL, so nothing more could be saved\n";
  std::this_thread::sleep_for(std::chrono::seconds(4));
  if (answered != answers || !fatal[number]) return;
  [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, kMessage.data(), kMessage.size());
  die_of(number);
}

// Waits for a tapped signal and returns its number, or 0 once the pipe is closed. This is written
// against CPython's own API because a daemon thread is unwound here when the interpreter exits.
PyObject* await_signal(PyObject*, PyObject* argument) {
  const auto descriptor = static_cast<int>(PyLong_AsLong(argument));
  char byte = 0;
  PyThreadState* state = PyEval_SaveThread();
  while (read(descriptor, &byte, 1) < 0 && errno == EINTR) continue;
  const int number = byte;
  try {
    if (number) std::thread(die_unless_answered, number, answered.load()).detach();
  } catch (const std::system_error&) {
  }
  PyEval_RestoreThread(state);
  ++answered;
  return PyLong_FromLong(number);
}

}  // namespace

void bind_signals(nb::module_& module) {
  static PyMethodDef functions[] = {{"await_signal", await_signal, METH_O, nullptr}, {}};
  if (PyModule_AddFunctions(module.ptr(), functions)) throw nb::python_error();
  // Call this straight after installing a Python handler.
  module.def("tap_signal", [](int number, int descriptor) {
    struct sigaction action = installed(number);
    pipe_end = descriptor;
    if (action.sa_flags & SA_SIGINFO || action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN) return;
    tapped[number] = action;
    action.sa_sigaction = tap;
    action.sa_flags |= SA_SIGINFO;
    sigaction(number, &action, nullptr);
  });
  module.def("stop_tapping", [] { pipe_end = -1; });
  module.def("set_signal_fatal", [](int number, bool is_fatal) {
    installed(number);
    fatal[number] = is_fatal;
  });
  module.def("die_of_signal", &die_of);
}

}  // namespace kprof
