"""Loaded by every process of tests/cluster: keeps it on loopback, and plants what it is told to."""

import os
import signal
import sys

_CALLS = ("socket.connect", "socket.bind", "socket.sendto")
_LOOKUPS = ("socket.getaddrinfo", "socket.gethostbyname")


def _stay_on_loopback(event, args):
    """Any other address is written down and refused before the call is made."""
    if event in _CALLS and isinstance(args[1], tuple):
        host = args[1][0]
    elif event in _LOOKUPS:
        host = args[0]
    else:
        return
    if host not in ("127.0.0.1", "::1"):
        with open(os.environ["STRAYS"], "a") as log:
            print(event, repr(host), sys.orig_argv, file=log)
        raise PermissionError(f"{host} is not loopback")


def _wrong_sums():
    import numpy as np

    from exactgrad.backends.numpy import NumpyKernels

    sound = NumpyKernels.matmul
    NumpyKernels.matmul = lambda *args: np.nextafter(sound(*args), np.float32(9))


def _one_wrong_negation():
    import numpy as np

    from exactgrad.backends.numpy import NumpyKernels

    sound = NumpyKernels.map

    def faulty(*args):
        results = sound(*args)
        return tuple(np.where(x.view(np.uint32) == 0x81234567, -x, x) for x in results)

    NumpyKernels.map = faulty


def _drifting_from_step_5():
    from exactgrad.recipes.training import Training

    sound = Training.batch
    Training.batch = lambda self, number: sound(self, number + (number >= 4))


def _killed_by_every_job():
    from exactgrad.cluster import worker as serving

    serving._REQUESTS["work"] = lambda *args: os.kill(os.getpid(), signal.SIGKILL)


def _other_numerics():
    import exactgrad

    exactgrad.NUMERICS_VERSION += 1


def _no_exactgrad():
    sys.modules["exactgrad"] = None


def _no_dask():
    sys.modules["dask"] = sys.modules["distributed"] = None


def _killed_at_second_job():
    """Of all the workers told so, the first to get there, and only once."""
    from exactgrad.cluster import worker as serving

    work, jobs = serving._REQUESTS["work"], []

    def fatal(*args):
        jobs.append(None)
        if len(jobs) == 2:
            try:
                os.mkdir(os.environ["STRAYS"] + ".killed")
            except FileExistsError:
                return work(*args)
            os.kill(os.getpid(), signal.SIGKILL)
        return work(*args)

    serving._REQUESTS["work"] = fatal


sys.addaudithook(_stay_on_loopback)
if plant := os.environ.get("PLANT"):
    globals()[f"_{plant}"]()
