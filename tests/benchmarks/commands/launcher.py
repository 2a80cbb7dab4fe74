"""`launcher.py SECONDS COMMAND...` runs a command, and prints its status, time and peak memory.

A process inherits its parent's peak, so the parent must be as small as this one.
"""

import json
import resource
import subprocess
import sys
import threading
import time

if __name__ == "__main__":
    start = time.perf_counter()
    process = subprocess.Popen(sys.argv[2:], stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
    # `wait` with a time limit polls, which would blur short times.
    timer = threading.Timer(float(sys.argv[1]), process.terminate)
    timer.start()
    status = process.wait()
    seconds = time.perf_counter() - start
    timer.cancel()
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
    print(json.dumps([status, seconds, peak]))
