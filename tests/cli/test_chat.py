"""`generate --chat`."""

import json
from pathlib import Path

import pytest
from tokenizers import Tokenizer, processors

import exactgrad as eg
from support.goldens import assert_refused, exactgrad
from support.tiny_models import save_tokenizer, tiny_model

TEMPLATE = """\
{{ bos_token }}{% for message in messages %}
  {% generation %}{{ message.role[0] }}{{ message.content | tojson }}{% endgeneration %}
{% endfor %}
{% if add_generation_prompt %}{{ strftime_now("%y") }}{% endif %}
"""
CHAT = ["generate", "bpe", "é<", "--chat", "-n3", "--backend=numpy"]


@pytest.fixture(autouse=True)
def tokenizer(folder):
    """It adds a token of its own, which a chat must not get."""
    with eg.use_backend("numpy"):
        eg.models.save(tiny_model(vocab_size=258, max_position_embeddings=32), "bpe")
    save_tokenizer("bpe/tokenizer.json")
    tokenizer = Tokenizer.from_file("bpe/tokenizer.json")
    tokenizer.post_processor = processors.TemplateProcessing("! $A", special_tokens=[("!", 0)])
    tokenizer.save("bpe/tokenizer.json")
    return tokenizer


def configure(template):
    settings = {"bos_token": {"content": "^"}, "chat_template": template}
    Path("bpe/tokenizer_config.json").write_text(json.dumps(settings))


@pytest.mark.parametrize("place", ["config", "list", "file"])
def test_the_prompt_is_the_templates(tokenizer, place):
    named = [{"name": "tool_use", "template": "x"}, {"name": "default", "template": TEMPLATE}]
    configure({"config": TEMPLATE, "list": named, "file": "outdated"}[place])
    if place == "file":
        Path("bpe/chat_template.jinja").write_text(TEMPLATE, "utf-8-sig", newline="\r\n")
    found = json.loads(exactgrad(*CHAT, "--system={{ 1 }}", "--json", "--golden=run.json").stdout)
    assert tokenizer.decode(found["prompt_ids"]) == '^s"{{ 1 }}"u"é<"25'
    assert exactgrad("verify", "run.json", "--model=bpe", "--backend=numpy").exit_code == 0


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (None, "no chat template"),
        (7, "must be a string"),
        ("{% if %}", "TemplateSyntaxError"),
        ("{{ raise_exception('no \x1b[2J system') }}", "no \\x1b[2J system"),
        ("{{ messages.__class__.__name__ }}", "SecurityError"),
        ("{% include 'text.txt' %}", "no loader"),
        ("{{ messages[0].role * 10**9 }}", "chat template fails"),
    ],
)
def test_a_bad_template_is_refused(template, cause):
    configure(template)
    assert_refused(exactgrad(*CHAT), cause)


def test_a_template_cannot_run_for_ever(monkeypatch):
    monkeypatch.setattr("exactgrad.models.chat.MAX_SECONDS", 0.3)
    configure("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}")
    assert_refused(exactgrad(*CHAT), "past the limit of 0.3 seconds")


def test_options_that_do_not_go_together():
    assert_refused(exactgrad("generate", "bpe", "--ids=1", "--chat"), "--chat needs PROMPT")
    assert_refused(exactgrad("generate", "bpe", "a", "--system=b"), "--system needs --chat")
