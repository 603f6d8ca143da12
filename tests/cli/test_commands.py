import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from tests import kit
from tests.checks.token_files import test_token_files as token_files
from tests.data_files.test_reading import as_lines, saved
from trainguard.cli import app

ROOT = str(Path(__file__).parents[2])
MODEL = ["--model", kit.tokenizer_folder()]
SCRIPT = """
import sys
from tests import kit
trainer = kit.trainer(None, learning_rate=float(sys.argv[2]))
try:
    trainer.train()
except Exception:
    if "--catch" not in sys.argv:
        raise
open("finished", "w").write(f"{__name__} {trainer.state.global_step}")
"""
OLMO = """
model: {max_sequence_length: 4096, vocab_size: 100278, embedding_size: 100352, eos_token_id: 100257}
global_train_batch_size: 1024
max_duration: 50e9T
data: {memmap_dtype: uint32, drop_last: true, paths: [part-0.npy]}
"""


def call(*arguments):
    if arguments[0] == "run":
        return call_in_a_process(*arguments)
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert "Traceback" not in result.output
    return result


def call_in_a_process(*arguments):
    """CliRunner captures nothing that a child prints."""
    search_path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), ROOT]))
    done = subprocess.run(
        [sys.executable, "-m", "trainguard", *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": search_path},
        capture_output=True,
        text=True,
        timeout=300,
    )
    output = done.stdout + done.stderr
    return SimpleNamespace(exit_code=done.returncode, stdout=done.stdout, stderr=done.stderr, output=output)


@pytest.fixture
def chats():
    return saved("chats.jsonl", as_lines(kit.chats()))


def test_check_exit_status_json_and_html(chats):
    assert call("check", chats, *MODEL).exit_code == 0
    result = call("check", chats, *MODEL, "--max-length", 8, "--json", "--html", "page.html", "--no-excerpts")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["schema_version"], report["findings"][0]["code"]) == (
        1,
        1,
        "answers-truncated-away",
    )
    page = Path("page.html").read_text()
    assert "max_length=8" in page and "ship" not in page + result.stdout
    assert call("check", chats, *MODEL, "--max-length", 8, "--ignore", "answers-truncated-away").exit_code == 0


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["check", "missing.jsonl", *MODEL], "no such file"),
        (["check", "chats.jsonl"], "--model"),
        (["check", "chats.jsonl", "--model", "./nowhere"], "tokenizer cannot be loaded"),
        (["check", "chats.jsonl", *MODEL, "--task", "ppo"], "task is one of"),
        (["check", "chats.jsonl", *MODEL, "--column", "prompt"], "NAME=YOURS"),
        (["check", "chats.jsonl", *MODEL, "--column", "prompt=query"], "no column 'query'"),
        (["check", "chats.jsonl", *MODEL, "--html", "chats.jsonl"], "not overwritten"),
        (["show", "chats.jsonl", *MODEL, "--row", 24], "no row 24"),
        (["tokens", "chats.jsonl"], "--sequence-length"),
        (["tokens", "--olmo-config", "missing.yaml"], "missing.yaml"),
        (["run", "missing.py"], "no such script"),
        (["run", "--skip-steps", -1, "chats.jsonl"], "cannot be negative"),
        (["explain", "no-step"], "did you mean 'no-steps'"),
    ],
)
def test_what_cannot_be_judged_exits_2(chats, arguments, says):
    result = call(*arguments)
    assert result.exit_code == 2 and says in result.output


def test_remote_code_runs_only_when_trusted(chats):
    kit.tokenizer().save_pretrained("remote")
    config = json.loads(Path("remote/tokenizer_config.json").read_text())
    config.update(tokenizer_class="Own", auto_map={"AutoTokenizer": [None, "own.Own"]})
    Path("remote/tokenizer_config.json").write_text(json.dumps(config))
    Path("remote/own.py").write_text(
        "from transformers import PreTrainedTokenizerFast\nopen('ran', 'w')\nclass Own(PreTrainedTokenizerFast): pass\n"
    )
    call("check", chats, "--model", "remote")
    assert not Path("ran").exists()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(Path("modules").absolute()))
        assert call("check", chats, "--model", "remote", "--trust-remote-code").exit_code == 0
    assert Path("ran").exists()


@kit.needs("mid")
@pytest.mark.parametrize("key", ["attn_implementation", "_attn_implementation_internal"])
def test_a_kernel_that_a_config_names_is_not_fetched(key, chats, monkeypatch):
    fetched = []
    for name, value in (("get_kernel", lambda name, **_: fetched.append(name)), ("_kernels_available", True)):
        monkeypatch.setattr(f"transformers.integrations.hub_kernels.{name}", value, raising=False)
    kit.tokenizer().save_pretrained("model")
    saved("model/config.json", json.dumps({**kit.llama(kit.tokenizer()).config.to_dict(), key: "someone/kernel"}))
    report = json.loads(call("check", chats, "--model", "model", "--json").stdout)
    assert not fetched and "token-id-out-of-range" in report["passed"]


def test_python_m_imports_no_library_from_the_working_folder():
    for name in ("typer.py", "numpy.py"):
        saved(name, "open('ran', 'w')")
    assert call_in_a_process("explain").exit_code == 0 and not Path("ran").exists()


def test_show_with_and_without_color():
    path = saved(
        "a.jsonl", as_lines([*kit.chats(1), {"messages": [kit.user("何時?"), kit.assistant("船は着く🚢です")]}])
    )
    assert "<|im_start|>⟦user" in call("show", path, *MODEL, "--row", 1).stdout
    second = ("show", path, *MODEL, "--row", 1, "--assistant-only-loss")
    assert "⟦船は着く🚢です<|im_end|>" in call(*second).stdout
    length = len(kit.chat_row(kit.tokenizer(), "何時?", "船は着く", end="")["labels"])
    cut = call(*second, "--max-length", length + 1).stdout
    assert "⟦船は着く🚢⟧⟨cut off: です" in cut and "\x1b" not in cut and "a.jsonl:2" in cut
    assert "\x1b[" in call("show", path, *MODEL, "--color").stdout


def test_show_says_where_a_row_is_not_trained_as_it_asks():
    turns = [{"from": "human", "value": "Why so late?"}, {"from": "gpt", "value": "No idea at all.", "weight": 0}]
    shown = call("show", saved("a.jsonl", as_lines([{"conversations": turns}])), *MODEL).stdout
    assert "warning[layout-needs-converting]" in shown and 'marked "weight": 0 are trained' in shown


def test_tokens_with_an_olmo_config_and_a_decoded_sample():
    token_files.dolma(token_files.tokens(vocab=100_278, eos=100_257), "uint32")
    result = call("tokens", "--olmo-config", saved("olmo.yaml", OLMO), "--json")
    assert result.exit_code == 1 and "4,194,304" in json.loads(result.stdout)["findings"][0]["message"]
    result = call("tokens", "--olmo-config", "olmo.yaml", "--global-batch-size", 1)
    assert result.exit_code == 0 and "data-repeats-too-often" in result.stdout
    path = token_files.raw(kit.ids(kit.tokenizer(), kit.FILLER + "<|im_end|>"))
    result = call("tokens", path, "--sequence-length", 8, "--global-batch-size", 2, "--tokenizer", MODEL[1])
    assert result.exit_code == 0 and "The ferry left the north pier" in result.stdout


def test_explain():
    assert "causal shift" in call("explain", "no-supervised-tokens").stdout
    assert "kto-one-class" in call("explain").stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "status", "finished"),
    [
        (["train.py", "--rate", 1e-3], 0, "__main__ 2"),
        (["-m", "train", "--rate", 1e-3, "--dry-run", "--help"], 0, "__main__ 2"),
        (["--dry-run", "train.py", "--rate", 1e-3], 0, None),
        (["--dry-run", "train.py", "--rate", 0], 1, None),
        (["train.py", "--rate", 0, "--catch"], 1, "__main__ 0"),
        (["--ignore", "learning-rate-zero", "train.py", "--rate", 0], 0, "__main__ 2"),
    ],
)
def test_run(arguments, status, finished):
    saved("train.py", SCRIPT)
    result = call("run", *arguments)
    assert result.exit_code == status and ("error[learning-rate-zero]" in result.output) == bool(status)
    assert (Path("finished").read_text() if Path("finished").exists() else None) == finished


@kit.needs("mid")
@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "code"),
    [
        ('kit.sft(None, [{"question": "Why?", "answer": "So."}])', "columns-missing"),
        ('kit.kto(None, kit.kto_rows(lambda index: "yes"))', "kto-labels-not-boolean"),
        ('kit.dpo(None, [{"chosen": [kit.user("A?")], "rejected": [kit.user("B?")]}])', "rows-rejected"),
    ],
)
def test_run_checks_the_raw_data_before_a_constructor_crashes_on_it(build, code):
    result = call("run", saved("train.py", f"from tests import kit\n{build}.train()"))
    assert result.exit_code == 1 and f"error[{code}]" in result.output


FALLS_BACK = """
from tests import kit
tok = kit.tokenizer(chat_template="{{ raise_exception('no system') if messages[0]['role'] == 'system' }}" + kit.CHATML)
rows = [{"messages": [{"role": "system", "content": "Be kind."}, *row["messages"]]} for row in kit.chats()]
try:
    trainer = kit.sft(None, rows, tok=tok)
except CAUGHT:
    trainer = kit.sft(None, kit.chats(), tok=tok)
trainer.train()
"""


@kit.needs("mid")
@pytest.mark.slow
@pytest.mark.parametrize(("caught", "status"), [("jinja2.TemplateError", 0), ("KeyError", 1)])
def test_run_lets_a_script_recover_from_a_templates_refusal(caught, status):
    result = call("run", saved("train.py", "import jinja2" + FALLS_BACK.replace("CAUGHT", caught)))
    assert result.exit_code == status and ("error[rows-rejected]" in result.output) == bool(status)


def test_run_says_so_when_nothing_trains():
    assert call("run", saved("idle.py", "")).exit_code == 2


@kit.needs("new")
@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "rows", "code"),
    [
        ("sft", kit.chats(), None),
        ("kto", kit.kto_rows(), None),
        ("kto", kit.kto_rows(lambda index: True), "kto-one-class"),
    ],
)
def test_run_on_trls_own_scripts(script, rows, code):
    kit.tokenizer().save_pretrained("model")
    kit.llama(kit.tokenizer()).save_pretrained("model")
    Path("data").mkdir()
    saved("data/train.jsonl", as_lines(rows))
    settings = (
        "--model_name_or_path model --dataset_name data --output_dir out --max_steps "
        "2 --use_cpu --bf16 false --report_to none"
    )
    result = call("run", "-m", f"trl.scripts.{script}", *settings.split())
    assert result.exit_code == bool(code) and (code or "(after step 2)") in result.output


@pytest.mark.slow
def test_the_demo():
    result = subprocess.run([sys.executable, "-m", "trainguard", "demo"], capture_output=True, text=True, check=True)
    assert (
        "0.00, 0.00" in result.stdout
        and "error[response-marker-not-found]" in result.stdout
        and "error[kto-one-class]" in result.stdout
        and "warning[learned-nothing]" in result.stdout
    )
    first, *_, last = map(float, result.stdout.rpartition("losses are ")[2].split(", "))
    assert "report is in" not in result.stdout and "settings" not in result.stdout + result.stderr
    assert last < first / 2 and not list(Path().iterdir())


def test_run_leaves_torch_to_its_script():
    command = [sys.executable, "-X", "importtime", "-m", "trainguard", "run", saved("nothing.py", "")]
    done = subprocess.run(command, env={**os.environ, "PYTHONPATH": ROOT}, capture_output=True, text=True)
    assert "| trainguard.cli" in done.stderr and " torch\n" not in done.stderr
