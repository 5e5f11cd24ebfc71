"""Running, pinning and measuring other processes. Linux only."""

import asyncio
import os
import re
import socket
import time
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path

_CORES = sorted(os.sched_getaffinity(0))


@asynccontextmanager
async def running(*command, **options):
    process = await asyncio.create_subprocess_exec(*command, **options)
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()


def leave_last_core():
    """Keep this process and its later children off the router's core."""
    os.sched_setaffinity(0, _CORES[:-1] or _CORES)


@contextmanager
def on_own_core():
    """Processes started inside get the last core."""
    os.sched_setaffinity(0, _CORES[-1:])
    try:
        yield
    finally:
        leave_last_core()


def cpu_seconds(pid):
    """User and system time of all the process's threads. The clock is clock_getcpuclockid(3)'s."""
    return time.clock_gettime(~pid << 3 | 2)


def memory_mib(pid, field="VmRSS"):
    """VmHWM is the peak."""
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def open_files(pid):
    return len(os.listdir(f"/proc/{pid}/fd"))


def free_ports(count):
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [listener.getsockname()[1] for listener in listeners]
    for listener in listeners:
        listener.close()
    return ports
