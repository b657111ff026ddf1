"""The files that the release wrote, and the command line that reads them."""

import json
import shutil
from pathlib import Path

from click.testing import CliRunner

from exactgrad_cli.main import main

STORED = Path(__file__).parents[1] / "data" / "release-0.1.0"


def enter_copy(folder, monkeypatch):
    shutil.copytree(STORED, folder, dirs_exist_ok=True)
    monkeypatch.chdir(folder)


def run(line, status=0):
    """The JSON report of a command that must end with this status."""
    command, *words = line.split()
    result = CliRunner().invoke(main, [command, "--json", *words], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.JSONDecoder().raw_decode(result.stdout[result.stdout.index("{") :])[0]


def read(path):
    return json.loads(Path(path).read_bytes())


def change_digest(path, entry=-1):
    """Changes one digit of an entry's digest in a golden, and gives that entry's step."""
    result = read(path)["results"][entry]
    old = result["digest"]
    new = f"{int(old[0], 16) ^ 1:x}{old[1:]}"
    Path(path).write_bytes(Path(path).read_bytes().replace(old.encode(), new.encode()))
    return result["step"]


def flip_bit(path, byte=-4):
    """In a safetensors file the default is the lowest bit of the last number."""
    content = bytearray(Path(path).read_bytes())
    content[byte] ^= 1
    Path(path).write_bytes(content)
