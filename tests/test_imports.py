"""Importing a module of ours changes no variable and reads nothing about the machine."""

import subprocess
import sys

WATCH = """
import importlib, pkgutil, sys

def by_us():
    frame = sys._getframe(2)
    while frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return frame.f_globals["__name__"] if "fedthorn" in frame.f_globals["__name__"] else None

def hook(event, arguments):
    probes = event == "open" and str(arguments[0]).startswith(("/proc/", "/sys/"))
    if (probes or event in ("os.putenv", "os.unsetenv", "os.chdir")) and by_us():
        print(by_us(), event, arguments[0])

sys.addaudithook(hook)
import fedthorn
for module in pkgutil.walk_packages(fedthorn.__path__, "fedthorn."):
    if not module.name.endswith("__main__"):
        importlib.import_module(module.name)
"""


def test_no_import_probes_the_machine_or_changes_the_environment():
    done = subprocess.run([sys.executable, "-c", WATCH], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
