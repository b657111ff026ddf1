"""Keeping the user's name, folders and environment out of what is written for others to read."""

import getpass
import os
import re
from collections.abc import Collection, Iterable
from contextlib import suppress

_SHORTEST_VALUE = 3  # "1" is no secret, and is in most names
_SHORTEST_WITHIN_WORDS = 4
# The folders of an absolute path, or of one that climbs out. Their names may have spaces.
_FOLDERS = re.compile(
    r"""(?!(?<=<)/\w+>)"""  # a closing tag has none
    r"""(?:(?<![\w.\])*/-])|(?<=(?<!\S)-\w))(?:~[\w.-]*|\.\.|[A-Za-z]:)?[/\\]+"""
    r"""(?:[^\s/\\'"](?:[^/\\'":;=\n]*[^\s/\\'"])?[/\\]+)*(?=\S)"""
)


def user_names() -> set[str]:
    """The login names, and those of the home folders."""
    names, homes = set(), {os.path.expanduser("~")}
    with suppress(OSError, KeyError):
        names.add(getpass.getuser())
    with suppress(ImportError, KeyError):
        import pwd

        account = pwd.getpwuid(os.getuid())
        names.add(account.pw_name)
        homes.add(account.pw_dir)
    return {*names, *(os.path.basename(home.rstrip(os.sep)) for home in homes)} - {""}


def secrets() -> set[str]:
    return user_names() | {value for value in os.environ.values() if len(value) >= _SHORTEST_VALUE}


def masked(text: str, hidden: Iterable[str]) -> str:
    """With `*` for each of them, in any case. A short one counts only as a word of its own."""
    folded = text.casefold()
    for secret in sorted((x for x in hidden if x.casefold() in folded), key=lambda x: (-len(x), x)):
        pattern = re.escape(secret)
        if len(secret) < _SHORTEST_WITHIN_WORDS:
            pattern = rf"(?<![^\W\d_]){pattern}(?![^\W\d_])"
        text = re.sub(pattern, "*", text, flags=re.IGNORECASE)
    return text


def anonymous(text: str, hidden: Collection[str]) -> str:
    """A path that leaves the current folder keeps only its last part."""
    return _FOLDERS.sub(".../", masked(text, hidden))
