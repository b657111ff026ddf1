"""The shell of a self-contained HTML page, which loads nothing and runs only its own script."""

from base64 import b64encode
from hashlib import sha256
from html import escape

from exactgrad.io.files import Output

PAGE = Output("page of exactgrad's", rb"<!DOCTYPE html>.*default-src 'none'; style-src 'sha256-")


def html_page(
    title: str, body: str, style: str, script: str = "", *, has_form: bool = False
) -> str:
    """`title` is plain text; `body` is markup, in which the caller has escaped users' text."""
    policy = f"default-src 'none'; style-src {_hash(style)}; base-uri 'none'; form-action "
    policy += "'self'" if has_form else "'none'"
    if script:
        policy += f"; script-src {_hash(script)}"
        body += f"\n<script>{script}</script>"
    return f"""<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{escape(title)}</title>
<style>{style}</style>
</head>
<body>
{body}
</body>
</html>
"""


def _hash(source: str) -> str:
    return f"'sha256-{b64encode(sha256(source.encode()).digest()).decode()}'"
