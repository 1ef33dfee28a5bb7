// Lets a recording note a crash. The process then dies of the same signal, in the same place.
#pragma once

#include <signal.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>

namespace kprof::crashes {

struct Fatal {
  int number;
  const char* name;
  struct sigaction earlier = {};
  bool is_installed = false;  // though perhaps under a later handler, which would pass the signal on to ours
};
inline Fatal fatal_signals[] = {
    {SIGSEGV, "SIGSEGV"}, {SIGABRT, "SIGABRT"}, {SIGBUS, "SIGBUS"}, {SIGFPE, "SIGFPE"}, {SIGILL, "SIGILL"},
};

// It gets the signal's name, and runs in a signal handler.
using Listener = void (*)(const char*);
inline std::atomic<Listener> listener = nullptr;
inline std::atomic<pid_t> listening_process = 0;

inline void tell(int number) {
  const Listener listening = listening_process == getpid() ? listener.exchange(nullptr) : nullptr;
  for (const Fatal& fatal : fatal_signals) {
    if (listening && fatal.number == number) listening(fatal.name);
  }
}

inline void on_signal(int number, siginfo_t* info, void*) {
  const int saved_errno = errno;
  tell(number);
  for (const Fatal& fatal : fatal_signals) {
    if (fatal.number == number) sigaction(number, &fatal.earlier, nullptr);
  }
  // A fault happens again when this returns, so that a core file shows where. A signal that was sent does not.
  if (!info || info->si_code <= 0) raise(number);
  errno = saved_errno;
}

inline bool is_ours(const struct sigaction& action) {
  return action.sa_flags & SA_SIGINFO && action.sa_sigaction == on_signal;
}

// A runtime such as Java's recovers from these signals, so a handler that is there already is left alone, unless the
// caller knows that it is fatal.
inline void listen(Listener given, bool handlers_are_fatal) {
  listening_process = getpid(), listener = given;
  for (Fatal& fatal : fatal_signals) {
    struct sigaction action;
    sigaction(fatal.number, nullptr, &action);
    const bool is_fatal = handlers_are_fatal && !fatal.is_installed && action.sa_handler != SIG_IGN;
    if (action.sa_handler != SIG_DFL && !is_fatal) continue;
    fatal.earlier = action, fatal.is_installed = true;
    action.sa_sigaction = on_signal, action.sa_flags = SA_SIGINFO | SA_ONSTACK;
    sigaction(fatal.number, &action, nullptr);
  }
}

inline void stop_listening() {
  listener = nullptr;
  for (Fatal& fatal : fatal_signals) {
    struct sigaction action;
    sigaction(fatal.number, nullptr, &action);
    if (is_ours(action)) sigaction(fatal.number, &fatal.earlier, nullptr), fatal.is_installed = false;
  }
}

}  // namespace kprof::crashes
