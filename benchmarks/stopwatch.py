"""Times whole processes. As a script it runs a command, and prints its seconds and megabytes."""

import os
import resource
import shlex
import subprocess
import sys
import time

# These slow down Python's start and NumPy, for both sides but not equally.
_SLOWING = ("PYTHONDONTWRITEBYTECODE", "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")


def timed(command: list[object]) -> tuple[float, float]:
    """The wall time, and the peak memory of the largest process."""
    words = list(map(str, command))
    environment = {name: value for name, value in os.environ.items() if name not in _SLOWING}
    root = os.path.dirname(os.path.dirname(__file__))
    # Through a small launcher: a child of this process would start at this one's peak memory.
    launcher = [sys.executable, "-S", __file__, *words]
    done = subprocess.run(launcher, cwd=root, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{shlex.join(words)} failed:\n{done.stderr}")
    seconds, megabytes = map(float, done.stdout.split())
    return seconds, megabytes


if __name__ == "__main__":
    started = time.perf_counter()
    code = subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL).returncode
    seconds = time.perf_counter() - started
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    print(seconds, peak * (1 if sys.platform == "darwin" else 1024) / 1e6)
    sys.exit(code)
