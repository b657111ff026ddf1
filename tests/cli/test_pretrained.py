"""`score`, `generate` and `train --from`, and checking their goldens with `--model`."""

import json
import sys
from pathlib import Path

import pytest

import exactgrad as eg
from exactgrad.goldens import bundled
from exactgrad.goldens import pretrained as model_runs
from exactgrad.goldens.chain import digest_of
from exactgrad.goldens.format import read_golden
from exactgrad.recipes import LARGE, pretrained
from exactgrad.recipes.base import Large
from exactgrad.recipes.pretrained import SCORE, ScoreSettings
from support.goldens import assert_refused, exactgrad
from support.tiny_models import save_tokenizer, tiny_model

SCORING = ["score", "bpe", "--text=the hen", "--grads"]
GENERATING = ["generate", "bpe", "the", "-n9", "--top-p=0.9"]
TUNING = ["train", "text.txt", "--from=bpe", "--steps=2", "--batch=1", "--sample=3"]


@pytest.fixture(autouse=True)
def checkpoints(folder):
    with eg.use_backend("numpy"):
        eg.models.save(tiny_model(), "bytes.safetensors")
        eg.models.save(tiny_model(vocab_size=258), "bpe")
        save_tokenizer("bpe/tokenizer.json")
        yield


def report(*args):
    result = exactgrad(*args, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def verify(*args):
    return exactgrad("verify", "run.json", "--model=bpe", *args)


def test_errors_against_binary64_show_the_order():
    words = "score", "bytes.safetensors", "--text=hello you", "--context=6", "--errors"
    plain, narrow = (report(*words, "--grads", f"--order={x}") for x in ("runs", "mma:a100:bf16"))
    assert plain["binary64_loss"] == narrow["binary64_loss"] == report(*words)["binary64_loss"]
    assert plain["loss_error"] == abs(eg.tensor(plain["loss"]).item() - plain["binary64_loss"])
    assert 0 < plain["loss_error"] < 1e-5
    assert 1e-8 < plain["gradient_error"] < 1e-5
    assert 1e-4 < narrow["gradient_error"] < 1e-1


def test_score_gives_the_bits_of_the_models_own_loss():
    model = tiny_model()
    loss = model.loss(list(b"hello"))
    loss.backward()
    Path("in.txt").write_text("hello\n")
    for given in ("--text=hello", "--ids=[104, 101,108 108,111]", "--file=in.txt"):
        found = report("score", "bytes.safetensors", given, "--grads")
        assert int(found["loss_bits"], 16) == loss.bits()
        assert found["perplexity"] == pytest.approx(2.718281828 ** found["loss"])
        assert found["gradients"] == {
            name: digest_of(parameter.grad.numpy()) for name, parameter in model.named_parameters()
        }


@pytest.mark.parametrize("command", [SCORING, GENERATING, TUNING], ids=lambda words: words[0])
def test_a_golden_is_the_same_on_each_backend_and_can_fail(command, fast_backend):
    data = ["--data=text.txt"] if command is TUNING else []
    digest = report(*command, "--backend=numpy", "--golden=first.json")["digest"]
    assert report(*command, "--backend=numpy")["digest"] == digest
    report(*command, f"--backend={fast_backend}", "--golden=run.json")
    assert Path("run.json").read_bytes() == Path("first.json").read_bytes()
    assert verify(*data).exit_code == 0
    Path("run.json").write_text(Path("run.json").read_text().replace(digest, digest[::-1]))
    assert verify(*data).exit_code == 1


def test_a_golden_knows_its_model_and_needs_no_tokenizer(monkeypatch):
    report(*SCORING, "--golden=run.json")
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    config = json.loads(Path("bpe/config.json").read_text())
    respelled = json.dumps(dict(reversed(config.items())), indent="\t").replace("\n", "\r\n")
    assert "1e-05" in respelled
    Path("bpe/config.json").write_bytes(respelled.replace("1e-05", "0.00001").encode("utf-8-sig"))
    assert verify().exit_code == 0
    assert_refused(exactgrad("verify", "run.json"), "--model MODEL")
    assert_refused(verify("--model=bytes.safetensors"), "is not the golden's")
    assert_refused(verify("--model=bytes.safetensors", "--model=bpe"), "is not the golden's")
    Path("bpe/config.json").write_text(json.dumps(config | {"rms_norm_eps": 1e-6}))
    assert_refused(verify(), "config.json has other settings")
    eg.models.save(tiny_model(seed=1, vocab_size=258), "bpe")
    assert_refused(verify(), "model.safetensors has")


@pytest.mark.parametrize("is_spelled", [True, False])
def test_a_scored_file_is_known_by_its_ids(monkeypatch, is_spelled):
    monkeypatch.setattr("exactgrad.record.MAX_SPELLED_IDS", 99 if is_spelled else 5)
    Path("in.jsonl").write_text('{"text": "the hen and the egg"}\n{"ids": [1, 2]}\n')
    assert report("score", "bpe", "--file=in.jsonl", "--golden=run.json")["windows"] == 4
    assert verify().exit_code == (0 if is_spelled else 2)
    Path("copy").write_bytes(Path("in.jsonl").read_text().replace("\n", "\r\n").encode("utf-16"))
    assert verify("--data=copy").exit_code == 0
    assert_refused(verify("--data=text.txt"), "text.txt has changed")


def test_generate_stops_at_the_end_token_and_that_verifies():
    ids = report(*GENERATING)["ids"]
    assert ids == eg.models.generate(eg.models.load("bpe"), [257], 9, top_p="0.9")
    eg.models.save(tiny_model(vocab_size=258, eos_token_ids=(ids[3],)), "bpe")
    found = report(*GENERATING, "--golden=run.json")
    assert (found["ids"], found["stopped"]) == (ids[:4], "end_token")
    assert verify().exit_code == 0
    assert report("generate", "bpe", "", "-n1")["prompt_ids"] == [ids[3]]


def test_generate_stops_at_the_generation_configs_end_and_an_older_golden_runs_on():
    ids = report(*GENERATING, "--golden=run.json")["ids"]
    Path("bpe/generation_config.json").write_text(json.dumps({"eos_token_id": [999, ids[3]]}))
    assert report("verify", "run.json", "--model=bpe")["results"][0]["steps"] == 9
    found = report(*GENERATING, "--golden=run.json")
    assert (found["ids"], found["stopped"]) == (ids[:4], "end_token")
    assert eg.models.generate(eg.models.load("bpe"), [257], 9, top_p="0.9") == ids[:4]
    Path("bpe/generation_config.json").write_text("{")
    assert verify().exit_code == 0
    assert_refused(exactgrad(*GENERATING), "generation_config.json")


def test_another_architecture_needs_transformers(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    Path("bpe/config.json").write_text('{"model_type": "gemma"}')
    assert_refused(exactgrad(*SCORING), "exactgrad[transformers]")
    assert_refused(exactgrad(*TUNING), 'model_type "gemma" is not implemented')


def test_fine_tuning_keeps_the_tokenizers_and_generation_files():
    names = "tokenizer_config.json special_tokens_map.json generation_config.json vocab.json"
    names = [*names.split(), "merges.txt", "tokenizer.model", "chat_template.jinja"]
    for name in names:
        Path("bpe", name).write_text(json.dumps({"name": name}))
    report(*TUNING, "--out=tuned")
    for name in [*names, "tokenizer.json"]:
        assert Path("tuned", name).read_bytes() == Path("bpe", name).read_bytes()
    Path("bpe/chat_template.jinja").unlink()
    assert_refused(exactgrad(*TUNING, "--out=tuned"), "another model's chat_template.jinja")


def test_generated_text_cannot_drive_the_terminal(monkeypatch):
    written = [(byte, eg.tensor([0])) for byte in "\x1b[2Jé\u200d\r\n\x9b[red]\r".encode()]
    monkeypatch.setattr(pretrained, "continuation", lambda *_: written)
    output = exactgrad("generate", "bytes.safetensors", "\a").output
    assert output == "\\x07\\x1b[2Jé\u200d\n\\x9b[red]\\r\n"


def test_fine_tuning_lowers_the_loss_and_saves_a_usable_model():
    report(*TUNING, "--steps=15", "--lr=0.02", "--warmup=1", "--out=tuned", "--golden=run.json")
    before, after = (report("score", name, "--text=the same")["loss"] for name in ("bpe", "tuned"))
    assert float(after) < float(before) - 0.3
    assert_refused(verify(), "--data FILE")
    save_tokenizer("bpe/tokenizer.json", [("t", "h"), ("m", "e")])
    assert_refused(verify("--data=text.txt"), "tokenizer of bpe has changed")


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["score", "bpe"], "exactly one of"),
        (["score", "bpe", "--ids=1"], "nothing to score"),
        (["score", "bpe", "--text="], "nothing to score"),
        (["score", "bpe", "--ids=1,x"], "whole numbers"),
        (["score", "bpe", "--ids=1,258"], "outside"),
        (["score", "bpe", "--file=none"], "none"),
        ([*SCORING, "--context=99"], "past the model's 8"),
        ([*SCORING, "--stride=8"], "stride"),
        ([*SCORING, "--golden=bpe/config.json"], "would overwrite"),
        (["generate", "bpe"], "either PROMPT"),
        (["generate", "bpe", ""], "prompt is empty"),
        ([*GENERATING, "--temperature=hot"], "temperature"),
        ([*GENERATING, "-n0"], "max_new_tokens"),
        ([*TUNING, "--width=4"], "--width is set by the model"),
        ([*TUNING, "--context=9"], "past the model's 8"),
        ([*TUNING, "--out=bpe"], "would overwrite"),
        ([*TUNING, "--out=new.safetensors"], "must be a folder"),
        (["verify", "--model=bpe"], "needs a golden"),
        (["verify", "g.json", "--data=text.txt", "--model=bpe"], "pins no model"),
        (["verify", "smollm2-score"], "--model HuggingFaceTB/SmolLM2-135M"),
        (["verify", "smollm2-score", "--model=bpe"], "is not the golden's"),
        (["regen", "--check", "smollm2-score"], "needs its model"),
        (["regen", "--check", "smollm2-score", "--model=bpe"], "is not the golden's"),
        (["regen", "--check", "--model=bpe"], "name of a large golden"),
    ],
)
def test_refusals(args, cause):
    assert_refused(exactgrad(*args), cause)


def test_regen_writes_a_large_golden_as_the_command_does(folder, monkeypatch):
    (folder / "large").mkdir()
    monkeypatch.setattr(bundled, "folder", lambda: folder)
    monkeypatch.setitem(bundled.TIERS, "large", bundled.Tier("numpy", ("reference",)))
    monkeypatch.setitem(
        LARGE, "tiny", Large("tiny", "bpe", SCORE, ScoreSettings(8, 4, True, "1 2"))
    )
    assert report("regen", "tiny", "--model=bpe")["results"][0]["status"] == "written"
    report("score", "bpe", "--ids=1,2", "--grads", "--golden=run.json")
    assert Path("large/tiny.json").read_bytes() == Path("run.json").read_bytes()
    assert report("verify", "tiny", "--model=bpe")["results"][0]["tier"] == "large"


def test_each_large_golden_is_what_the_bundle_asks_for():
    assert bundled.orphans() == []
    for name, item in LARGE.items():
        header = read_golden(bundled.path_of(name)).header
        with eg.use_numerics(item.numerics):
            assert header == model_runs.model_header(item.recipe, item.settings, header.data)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json"])
def test_a_folder_with_somebody_elses_file_is_left_alone(folder, name):
    (folder / name).write_text("{}")
    assert_refused(exactgrad("train", "text.txt", "--context=4", "--out=."), name)
    assert (folder / name).read_text() == "{}"


def test_slips_in_what_is_scored_are_refused(folder, monkeypatch):
    assert_refused(exactgrad("score", "bpe", "--ids=1, ,2"), "missing between two commas")
    (folder / "records.txt").write_text('[{"input_ids": [1, 2], "label": [-100, 2]}]')
    assert_refused(exactgrad("score", "bpe", "--file=records.txt"), 'the key is "labels"')
    monkeypatch.setattr("exactgrad.recipes.pretrained.MAX_ACTIVATIONS", 500)
    assert_refused(exactgrad("score", "bpe", "--ids=1,2,3"), "lower --context")
