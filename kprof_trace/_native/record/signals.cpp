// Lets a thread hear of a signal while the main thread is stuck in native code.
//
// Python runs its handlers on the main thread only, and its one wake-up descriptor belongs to
// asyncio. A tap goes in front of the installed handler: it rings a semaphore and then calls that
// handler. A pipe would not do, since the job may close any descriptor and reuse its number.
#include <fcntl.h>
#include <semaphore.h>
#include <signal.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <chrono>
#include <stdexcept>
#include <string>
#include <thread>

#include "python.h"

namespace kprof {
namespace {

struct sigaction tapped[NSIG];
std::atomic<pid_t> listener = 0;  // the process that taps, or 0
std::atomic<sem_t*> bell = nullptr;
std::atomic<bool> rung[NSIG];
std::atomic<bool> ends_process[NSIG];  // the signal would, had we not caught it
std::atomic<bool> saving = false;
std::atomic<uint64_t> answered = 0;

// Python's signal module would refuse to do this off the main thread.
void die_of(int number) {
  signal(number, SIG_DFL);
  kill(getpid(), number);
}

void tap(int number, siginfo_t*, void*) {
  const int saved_errno = errno;
  if (listener == getpid()) {
    rung[number] = true;
    sem_post(bell);
  } else if (ends_process[number]) {
    die_of(number);  // a child that has just been forked, whose Python would forget the signal
  }
  errno = saved_errno;
  tapped[number].sa_handler(number);
}

struct sigaction installed(int number) {
  struct sigaction action;
  require(number > 0 && number < NSIG && !sigaction(number, nullptr, &action), "no such signal");
  return action;
}

sem_t* new_bell() {
#if defined(__APPLE__)  // which has only named semaphores
  const std::string name = "/kprof" + std::to_string(getpid());
  sem_t* made = sem_open(name.c_str(), O_CREAT, 0600, 0);
  sem_unlink(name.c_str());
  require(made != SEM_FAILED, "no semaphore could be made");
#else
  sem_t* made = new sem_t;
  sem_init(made, 0, 0);
#endif
  return made;
}

void start_tapping() {
  static pid_t owner = 0;  // a process keeps its bell, since a signal may be ringing it at any moment
  if (std::exchange(owner, getpid()) != getpid()) bell = new_bell();
  for (auto& flag : rung) flag = false;
  saving = false;
  listener = getpid();
}

void stop_tapping() {
  for (auto& flag : ends_process) flag = false;
  if (listener.exchange(0) == getpid()) sem_post(bell);
}

// Returns the next tapped signal, or 0 once tapping has stopped.
int next_signal() {
  while (listener) {
    for (int number = 1; number < NSIG; ++number) {
      if (rung[number].exchange(false)) return number;
    }
    sem_wait(bell);
  }
  return 0;
}

// Native code that holds the GIL stops every Python thread, and must not make the job unkillable.
void die_unless_answered(int number, uint64_t answers) {
  constexpr std::string_view kMessage = "kprof_trace: native code holds the GIL, so nothing more could be saved\n";
  std::this_thread::sleep_for(std::chrono::seconds(4));
  // Saving a large trace keeps the GIL for long, too.
  if (answered != answers || !ends_process[number] || saving) return;
  [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, kMessage.data(), kMessage.size());
  die_of(number);
}

// This is written against CPython's own API because a daemon thread is unwound here when the
// interpreter exits.
PyObject* await_signal(PyObject*, PyObject*) {
  PyThreadState* state = PyEval_SaveThread();
  const int number = next_signal();
  try {
    if (number) std::thread(die_unless_answered, number, answered.load()).detach();
  } catch (const std::system_error&) {
  }
  PyEval_RestoreThread(state);
  ++answered;
  return PyLong_FromLong(number);
}

// This too may be unwound when the interpreter exits, so it has nothing with a destructor.
void call_on_this_thread(void* function) {
  const PyGILState_STATE state = PyGILState_Ensure();
  PyObject* result = PyObject_CallNoArgs(static_cast<PyObject*>(function));
  if (!result) PyErr_WriteUnraisable(static_cast<PyObject*>(function));
  Py_XDECREF(result);
  Py_DECREF(static_cast<PyObject*>(function));
  PyGILState_Release(state);
}

// Python 3.12's own function refuses this in an exit handler, which is where `kprof run` saves.
void start_thread(nb::callable function) {
  if (PyThread_start_new_thread(call_on_this_thread, function.ptr()) == PYTHREAD_INVALID_THREAD_ID) {
    throw std::runtime_error("can't start new thread");
  }
  function.release();
}

}  // namespace

void bind_signals(nb::module_& module) {
  static PyMethodDef functions[] = {{"await_signal", await_signal, METH_NOARGS, nullptr}, {}};
  if (PyModule_AddFunctions(module.ptr(), functions)) throw nb::python_error();
  module.def("start_thread", &start_thread);
  module.def("start_tapping", &start_tapping);
  module.def("stop_tapping", &stop_tapping);
  // Call this straight after installing a Python handler.
  module.def("tap_signal", [](int number, bool is_fatal) {
    struct sigaction action = installed(number);
    ends_process[number] = is_fatal;
    if (action.sa_flags & SA_SIGINFO || action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN) return;
    tapped[number] = action;
    action.sa_sigaction = tap;
    action.sa_flags |= SA_SIGINFO;
    sigaction(number, &action, nullptr);
  });
  module.def("set_saving", [](bool is_saving) { saving = is_saving; });
  module.def("die_of_signal", &die_of);
  // Changes only what Python calls. Its own function would also reset the signal's flags, and any native handler.
  module.def("swap_python_handler", [](nb::callable install, int number, nb::handle handler) {
    const struct sigaction action = installed(number);
    nb::object previous = install(number, handler);
    sigaction(number, &action, nullptr);
    return previous;
  });
}

}  // namespace kprof
