"""A chat's prompt, by the tokenizer's template.

A template is a stranger's program, so `template_sandbox.py` runs it in a process of its own.
"""

import json
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from exactgrad.errors import ArgumentError, FileError
from exactgrad.io.documents import Fields
from exactgrad.io.files import read_bytes
from exactgrad.io.packages import importing
from exactgrad.io.text import decode, printable
from exactgrad.models.sources import (
    MAX_JSON_BYTES,
    SPECIAL_TOKENS_FILE,
    TEMPLATE_FILE,
    TOKENIZER_CONFIG_FILE,
    Source,
    read_json,
    using,
)

MAX_SECONDS = 20


def chat_prompt(source: Source, messages: Sequence[Mapping[str, str]]) -> str:
    """The text up to the assistant's answer, with all its special tokens spelled out."""
    settings: dict[str, Any] = {}
    for file in (SPECIAL_TOKENS_FILE, TOKENIZER_CONFIG_FILE):
        if path := source.find(file):
            with using("tokenizer's settings", path):
                settings |= {k: v for k, v in read_json(path).items() if v is not None}
    tokens = {
        name: token.get("content") if isinstance(token, dict) else token
        for name, token in settings.items()
        if name.endswith("_token") and isinstance(token, str | dict)
    }
    chat = {"messages": messages, "add_generation_prompt": True, "tools": None, "documents": None}
    return _rendered(_template(source, settings), tokens | chat)


def _template(source: Source, settings: dict[str, Any]) -> str:
    if path := source.find(TEMPLATE_FILE):
        try:
            return decode(read_bytes(path, MAX_JSON_BYTES, "chat template"))
        except UnicodeDecodeError:
            raise FileError(f"the chat template {path} is not UTF-8") from None
    template = settings.get("chat_template")
    if isinstance(template, list):
        named = (x for x in template if isinstance(x, dict) and x.get("name") == "default")
        template = next(named, {}).get("template")
    if not template:
        raise ArgumentError(
            f"the model has no chat template, in {TEMPLATE_FILE} or in {TOKENIZER_CONFIG_FILE}"
        )
    with using("tokenizer's settings", TOKENIZER_CONFIG_FILE):
        return Fields({"chat_template": template}).take("chat_template", str)


def _rendered(template: str, variables: Mapping[str, Any]) -> str:
    with importing("jinja2", advice="a chat template needs: pip install 'exactgrad[models]'"):
        import jinja2  # noqa: F401
    command = [sys.executable, "-P", str(Path(__file__).with_name("template_sandbox.py"))]
    job = json.dumps([template, variables]).encode()
    try:
        done = subprocess.run(command, input=job, capture_output=True, timeout=MAX_SECONDS)
    except subprocess.TimeoutExpired:
        raise FileError(f"the chat template is past the limit of {MAX_SECONDS} seconds") from None
    if done.returncode:
        reason = " ".join(done.stderr.decode(errors="replace").split())[-200:]
        raise FileError(f"the chat template fails: {printable(reason) or 'it was killed'}")
    return str(json.loads(done.stdout))
