"""Timing several things side by side on a noisy machine."""

import platform
import re
import statistics
import time
from functools import partial
from pathlib import Path

import torch

_PRODUCT = re.compile(r"aten::((add|b|baddb)?mm_?$|.*conv(olution|2d)|_scaled_dot_product)")


def now(device="cpu"):
    """The clock, once the device has done all that it was asked."""
    if device != "cpu":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def seconds(job, device="cpu"):
    start = now(device)
    job()
    return now(device) - start


def product_seconds(job, device="cpu"):
    """The part of a job's time that is spent inside torch's products and convolutions."""
    with torch.profiler.profile() as profile:
        job()
    clock = "self_cpu_time_total" if device == "cpu" else "self_device_time_total"
    events = profile.key_averages()
    return sum(getattr(event, clock) for event in events if _PRODUCT.match(event.key)) / 1e6


def interleaved(timers, repeats, patience=float("inf")):
    """The median of the times that each timer returns. No round starts after `patience` seconds."""
    times, start = {name: [] for name in timers}, now()
    for _ in range(repeats):
        for name, timer in timers.items():
            times[name].append(timer())
        if now() - start > patience:
            break
    return {name: statistics.median(runs) for name, runs in times.items()}


def medians(jobs, repeats, device="cpu"):
    """Each job's median time in seconds, from interleaved runs after one to warm up."""
    timers = {name: partial(seconds, job, device) for name, job in jobs.items()}
    interleaved(timers, 1)
    return interleaved(timers, repeats)


def _processor():
    listed = Path("/proc/cpuinfo")
    lines = listed.read_text().splitlines() if listed.exists() else []
    names = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    return f"{next(names, platform.machine())} ({torch.backends.cpu.get_cpu_capability()})"


def machine(device="cpu"):
    host = f"{_processor()}, {torch.get_num_threads()} threads"
    hardware = host if device == "cpu" else f"{torch.cuda.get_device_name(device)}, {host}"
    return f"Python {platform.python_version()}, torch {torch.__version__}, {hardware}"
