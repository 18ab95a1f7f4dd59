"""Signals that arrive at the worst moments, each in a process of its own."""

import subprocess
import sys

import psutil
import pytest

PRELUDE = """
import ctypes, os, signal, subprocess, time
from moe_runtime.cluster.descendants import no_process_left
from moe_runtime.cluster.interrupts import exit_on_signals, handlers_kept, on_interrupt

def say(text):
    return lambda: print(text, flush=True)

def send(number=signal.SIGINT):
    os.kill(os.getpid(), number)
    time.sleep(5)

class Finaliser:
    def __del__(self):
        send()

signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_IGN)
exit_on_signals()
"""
MOMENTS = {
    "fork hook": ("os.register_at_fork(after_in_parent=send); subprocess.run('true', preexec_fn=int)", 130),
    "finaliser": ("Finaliser()", 130),
    "bare except": ("try: send()\n    except BaseException: pass", 130),
    # A second lock of a mutex never returns to Python, not even for a signal.
    "native wait": (
        "subprocess.Popen(f'sleep 0.3; kill {os.getpid()}', shell=True); mutex = ctypes.create_string_buffer(64)\n"
        "    for _ in range(2): ctypes.CDLL(None).pthread_mutex_lock(mutex)",
        143,
    ),
    "library's handler": ("with handlers_kept(): signal.signal(15, signal.SIG_IGN); send(15)", 143),
    "event loop": ("signal.set_wakeup_fd(-1); send()", 130),
    "failing cleanup": ("with on_interrupt(lambda: 1 / 0): send()", 130),
    "second signal": ("with on_interrupt(lambda: (os.kill(os.getpid(), 15), time.sleep(0.2))): send()", 130),
}


def run(code, status):
    done = subprocess.run([sys.executable, "-c", PRELUDE + code], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (status, "")
    return done.stdout.split()


@pytest.mark.parametrize("moment", MOMENTS)
def test_no_signal_is_lost(moment):
    step, status = MOMENTS[moment]
    code = f"""
with on_interrupt(say('finished')):
    pass
with on_interrupt(say('outer')), on_interrupt(say('inner')):
    {step}
print('went on')
"""
    assert run(code, status) == ["inner", "outer"]


def test_an_ignored_signal_and_a_childs_signal_end_nothing_else():
    code = """
import warnings
warnings.filterwarnings('ignore', 'This process .* is multi-threaded')  # from Python 3.12 on, at a fork
os.kill(os.getpid(), signal.SIGHUP)
with on_interrupt(say('cleaned')), handlers_kept():
    if not (child := os.fork()):
        send(signal.SIGTERM)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""
    assert run(code, 0) == ["-15"]


@pytest.mark.parametrize("ending, status", [("pass", 0), ("send()", 130)])
def test_orphans_are_killed_and_earlier_children_are_not(ending, status):
    code = f"""
earlier = subprocess.Popen(['sleep', '60'], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
print(earlier.pid, flush=True)
with no_process_left():
    subprocess.run('sleep 60 >/dev/null 2>&1 & echo $!', shell=True)
    {ending}
"""
    earlier, orphan = map(int, run(code, status))
    survivor = psutil.Process(earlier)
    assert survivor.status() != psutil.STATUS_ZOMBIE
    survivor.kill()
    assert not psutil.pid_exists(orphan)


def test_the_handlers_are_set_before_any_slow_import():
    assert run("import sys, moe_runtime.__main__; print('torch' in sys.modules)", 0) == ["False"]
