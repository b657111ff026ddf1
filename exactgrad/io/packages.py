"""Optional packages: saying whether one is missing, or installed and broken."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from exactgrad.errors import ExactGradError, MissingDependencyError


def is_installed(package: str) -> bool:
    try:
        return find_spec(package) is not None
    except (ImportError, ValueError):
        return False


@contextmanager
def importing(*packages: str, advice: str) -> Iterator[None]:
    """Surrounds the imports of `packages`. `advice` is the error if one is not installed."""
    try:
        yield
    except ExactGradError:
        raise
    except Exception as error:  # a broken installation can raise anything
        if not all(map(is_installed, packages)):
            raise MissingDependencyError(advice) from error
        cause = f"{type(error).__name__}: {str(error).strip()}".partition("\n")[0]
        raise MissingDependencyError(
            f"{' with '.join(packages)} is installed, but importing it fails with {cause}"
        ) from error
