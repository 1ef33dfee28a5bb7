"""Awkward programs give the same output, exceptions and exit status, whether they are recorded or not."""

import re
import sys
import textwrap

import pytest

from tests.support import run, write

PROGRAMS = {
    "terminates a new child": """
        import multiprocessing as mp, time
        for _ in range(5):
            child = mp.get_context("fork").Process(target=time.sleep, args=(3,))
            child.start(), child.terminate(), child.join()
            print(child.exitcode)
        time.sleep(1.8)
    """,
    "forks, and the child exits or raises": """
        for ending in (lambda: sys.exit(3), lambda: os._exit(4), lambda: os.kill(os.getpid(), signal.SIGTERM)):
            if not (pid := os.fork()):
                ending()
            print(os.waitpid(pid, 0)[1], flush=True)
    """,
    "has alarms during flushes and collections": """
        import gc, time
        def on_alarm(*_): raise TimeoutError
        class Slow:
            def __float__(self): return time.sleep(0.02) or 1.0
        signal.signal(signal.SIGALRM, on_alarm)
        heap = [[] for _ in range(300_000)]
        for action in (kp.step, gc.collect, lambda: kp.counter("c", Slow())):
            for _ in range(3000): kp.mark("x")
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.002)
                action(), time.sleep(2)
            except TimeoutError: print("timed out")
        print(signal.getsignal(signal.SIGALRM) is on_alarm)
    """,
    "handles, ignores and waits for signals": """
        import asyncio, time
        print(signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT))
        for handler in (lambda *_: print("handled"), signal.SIG_IGN, signal.SIG_DFL):
            signal.signal(signal.SIGTERM, handler)
            if handler != signal.SIG_DFL: signal.raise_signal(signal.SIGTERM)
        async def serve():
            heard = asyncio.Event()
            asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, heard.set)
            kp.step(), os.kill(os.getpid(), signal.SIGUSR1)
            print(await heard.wait())
        asyncio.run(serve())
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        os.kill(os.getpid(), signal.SIGTERM), time.sleep(0.05)
        print(signal.sigwait([signal.SIGTERM]))
    """,
    "joins every thread": """
        import threading, time
        threading.Thread(target=lambda: 1 / 0, name="failing").start()
        [thread.join() for thread in threading.enumerate() if thread is not threading.current_thread()]
        print(threading.active_count())
        threading.Thread(target=time.sleep, args=(600,), daemon=True).start()
        threading.Timer(0.1, print, ["after the main thread"]).start()
    """,
    "closes its descriptors": """
        import atexit
        os.closerange(3, 100)
        files = [open(f"{n}.txt", "w") for n in range(4)]
        kp.step(), print([file.fileno() for file in files])
        atexit.register(lambda: print([(file.write("x"), file.close()) for file in files]))
    """,
    "closes its output": "print(1, flush=True), os.close(1), os.close(2), sys.exit(5)",
    "shadows modules": "import secrets, statistics, click; print(secrets.OWN, statistics.OWN, click.OWN)",
    "raises": "raise ValueError('its own') from KeyError(1)",
    "exits with text": "sys.exit('why')",
    "exits at once": "print(1, flush=True), os._exit(7)",
    "is interrupted": "signal.signal(signal.SIGINT, signal.default_int_handler), signal.raise_signal(signal.SIGINT)",
    "is terminated": "print(1, flush=True), signal.raise_signal(signal.SIGTERM)",
    "crashes": "import ctypes; print(1, flush=True), ctypes.string_at(0)",
    "aborts": "print(1, flush=True), os.abort()",
    "catches its exit, and is sampled": """
        import time
        try: sys.exit(3)
        except SystemExit as error: print(error.code, error.__context__, sys.exit.__name__)
        def deep(n): return deep(n - 1) if n else sum(range(10**7))
        print(deep(900), time.sleep(0.3), len(sys._current_frames()) <= 2, os.open("job.py", 0) < 10)
    """,
    "is killed": "signal.raise_signal(signal.SIGKILL)",
    "execs": "os.execv(sys.executable, ['python', '-c', 'import signal as s; print(s.pthread_sigmask(0, []))'])",
}


def outcome(folder, body, how):
    opening = 'kp.record("run.pftrace", flush_every=1)' if how == "record" else "contextlib.nullcontext()"
    source = f"import contextlib, os, signal, sys, kprof_trace as kp\nwith {opening}:\n"
    write(folder / "job.py", source + textwrap.indent(textwrap.dedent(body), "    "))
    launcher = ["-m", "kprof_trace", "run", "--flush-every", "1"] * (how == "run")
    done = run(sys.executable, *launcher, "job.py", cwd=folder, status=None, timeout=60)
    # The manual states the second: from Python 3.12 on, a fork warns of our watchdog.
    ours = r"(?m)^kprof_trace: wrote .*\n|^.* is multi-threaded, use of fork.*\n.*\n"
    return done.returncode, done.stdout, re.sub(ours, "", done.stderr)


@pytest.mark.parametrize("name", PROGRAMS)
def test_recording_changes_nothing(tmp_path, name):
    for module in ("secrets", "statistics", "click"):
        write(tmp_path / f"{module}.py", "OWN = True")
    plain = outcome(tmp_path, PROGRAMS[name], "plain")
    assert plain != (0, "", "") and "Syntax" not in plain[2]
    assert [outcome(tmp_path, PROGRAMS[name], how) for how in ("record", "run")] == [plain] * 2
