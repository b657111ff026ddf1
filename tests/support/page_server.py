from contextlib import contextmanager
from threading import Thread

from exactgrad.teach.pictures.server import PageServer


@contextmanager
def serving():
    with PageServer() as server:
        thread = Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
