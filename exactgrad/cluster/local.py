"""Worker processes on this machine. They are outside the terminal's reach, and end with us.

Each runs this module, with the scheduler's address, a name and a folder as its arguments.
"""

import asyncio
import logging
import os
import shutil
import subprocess
import sys
from pathlib import Path
from threading import Thread

from exactgrad.cluster.jobs import ClusterError

LOOPBACK = "127.0.0.1"
# Dask opens an HTTP port whatever it is told. With these settings the port serves nothing.
NO_PAGES: dict[str, object] = {f"distributed.{x}.http.routes": [] for x in ("scheduler", "worker")}
_RESTARTS = 3


def shares_of_cores(workers: int) -> list[int]:
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    return [max(len(range(number, cores, workers)), 1) for number in range(workers)]


class LocalWorkers:
    def __init__(self, address: str, folder: str) -> None:
        self._address, self._folder = address, Path(folder)
        self._threads: list[int] = []
        self._processes: list[subprocess.Popen[bytes]] = []
        self._restarts = 0

    def start(self, threads: list[int]) -> None:
        self._threads = threads
        for number in range(len(threads)):
            self._processes.append(self._started(number))

    def supervise(self) -> None:
        for number, process in enumerate(self._processes):
            if process.poll() is not None:
                self._restarts += 1
                if self._restarts > _RESTARTS * len(self._processes):
                    last = self._log(number).read_text(errors="replace").strip().splitlines()[-1:]
                    cause = "".join(last) or f"status {process.returncode}"
                    raise ClusterError(f"the local workers keep dying: {cause}")
                process.communicate()
                self._processes[number] = self._started(number)

    def stop(self) -> None:
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.communicate()

    def _log(self, number: int) -> Path:
        return self._folder / f"{number}.log"

    def _started(self, number: int) -> subprocess.Popen[bytes]:
        name = f"local-{number + 1}" + (f".{self._restarts}" if self._restarts else "")
        module = "exactgrad.cluster.local"
        settings = {
            "EXACTGRAD_THREADS": str(self._threads[number]),
            "TMPDIR": str(self._folder),
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        }
        with self._log(number).open("wb") as log:
            return subprocess.Popen(
                [sys.executable, "-P", "-m", module, self._address, name, self._folder],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=os.environ | settings,
                start_new_session=True,
            )


def _end_with_parent(folder: str) -> None:
    """The pipe closes however the parent ends. If we live to see it, nobody else has tidied up."""
    os.read(sys.stdin.fileno(), 1)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


async def _serve(address: str, name: str, folder: str) -> None:
    import dask
    from distributed import Worker

    logging.disable(logging.WARNING)
    dask.config.set(NO_PAGES | {"distributed.worker.profile.enabled": False})
    worker = await Worker(
        address,
        name=name,
        host=LOOPBACK,  # or Dask finds its own address by the route to one outside
        dashboard=False,
        dashboard_address=f"{LOOPBACK}:0",
        nthreads=1,
        memory_limit=0,
        local_directory=folder,
    )
    await worker.finished()


if __name__ == "__main__":
    watch = Thread(target=_end_with_parent, args=sys.argv[3:], daemon=True)
    watch.start()
    asyncio.run(_serve(*sys.argv[1:]))
    watch.join(1)
