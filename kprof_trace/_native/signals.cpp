// Lets a thread hear of a signal while the main thread is stuck in native code.
//
// Python runs its handlers on the main thread only, and its one wake-up descriptor belongs to
// asyncio. A tap goes in front of the installed handler: it writes the signal's number to a pipe
// and then calls that handler.
#include <signal.h>
#include <unistd.h>

#include <cerrno>

#include "python.h"

namespace kprof {
namespace {

struct sigaction tapped[NSIG];
volatile sig_atomic_t pipe_end = -1;

void tap(int number, siginfo_t* info, void* context) {
  const int saved_errno = errno;
  const auto byte = static_cast<char>(number);
  if (pipe_end >= 0) {
    [[maybe_unused]] const ssize_t written = write(pipe_end, &byte, 1);
  }
  errno = saved_errno;
  const struct sigaction& next = tapped[number];
  next.sa_flags& SA_SIGINFO ? next.sa_sigaction(number, info, context) : next.sa_handler(number);
}

struct sigaction installed(int number) {
  struct sigaction action;
  require(number > 0 && number < NSIG && !sigaction(number, nullptr, &action), "no such signal");
  return action;
}

}  // namespace

void bind_signals(nb::module_& module) {
  module.def("tap_signal", [](int number, int descriptor) {
    struct sigaction action = installed(number);
    pipe_end = descriptor;
    // Only Python's own handler is tapped. Another library's may have been put in front of our
    // tap and call it in turn, and tapping that would make a loop.
    if (action.sa_flags & SA_SIGINFO || action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN) return;
    if (tapped[number].sa_handler && tapped[number].sa_handler != action.sa_handler) return;
    tapped[number] = action;
    action.sa_sigaction = tap;
    action.sa_flags |= SA_SIGINFO;
    sigaction(number, &action, nullptr);
  });
  module.def("untap_signal", [](int number) {
    pipe_end = -1;
    if (installed(number).sa_sigaction == tap) sigaction(number, &tapped[number], nullptr);
  });
  // Python's signal module would refuse to do this off the main thread.
  module.def("die_of_signal", [](int number) {
    signal(number, SIG_DFL);
    kill(getpid(), number);
  });
}

}  // namespace kprof
