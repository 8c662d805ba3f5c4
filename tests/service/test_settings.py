import gc
import logging
import re
import signal
import sys

import pytest
from threadpoolctl import threadpool_limits

from liquid_service.cli import main
from liquid_service.settings import Settings
from tests.processes import REPOSITORY_ROOT, run_command


@pytest.fixture
def restore_process_state():
    """Undo the changes that `serve` makes to its process, which would otherwise apply to every later test."""
    switch_interval = sys.getswitchinterval()
    gc_thresholds = gc.get_threshold()
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)}
    log_levels = {logger: logger.level for logger in map(logging.getLogger, (None, "uvicorn", "kafka"))}
    with threadpool_limits():
        yield
    sys.setswitchinterval(switch_interval)
    gc.set_threshold(*gc_thresholds)
    for number, handler in handlers.items():
        signal.signal(number, handler)
    for logger, level in log_levels.items():
        logger.setLevel(level)


def test_precedence_is_flag_then_environment_then_secrets_then_config_file(tmp_path, monkeypatch):
    config = tmp_path / "liquid.toml"
    config.write_text(
        'port = 1\nn_voters = 1\nhidden = [8, 4]\nteach_token = "file"\npredict_token = "file"\nmechanism = "KBAT"\n'
        "[mechanism_options]\nk = 2\n"
    )
    (tmp_path / "liquid_teach_token").write_text("secret\n")
    (tmp_path / "liquid_predict_token").write_text("secret\n")
    variables = {"PORT": 2, "N_VOTERS": 2, "PREDICT_TOKEN": "env", "CONFIG": config, "SECRETS_DIR": tmp_path}
    for name, value in variables.items():
        monkeypatch.setenv(f"LIQUID_{name}", str(value))
    settings = Settings.from_sources(port="3")
    assert (settings.port, settings.n_voters, settings.hidden, settings.mechanism_options) == (3, 2, (8, 4), {"k": 2})
    assert (settings.teach_token.get_secret_value(), settings.predict_token.get_secret_value()) == ("secret", "env")
    assert (settings.mechanism, Settings(mechanism="StudentExpert").mechanism) == ("kbat", "student_expert")
    assert "secret" not in repr(settings)


@pytest.mark.usefixtures("restore_process_state")
@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        ("--host 0.0.0.0", "LIQUID_TEACH_TOKEN"),
        ("--teach-token sesame --predict-token sesame", "must differ"),
        ("--teach-token sésame-sesame", "teach_token: a token is"),
        ("--topic events", "topic needs --kafka"),
        ("--role replica", "a replica needs --kafka"),
        ("--kafka 127.0.0.1:1 --kafka-password sesame", "SASL_SSL"),
        ("--kafka 127.0.0.1:1 --predict-topic liquid", "must differ"),
        ("--kafka 127.0.0.1:1 --id-field id", "id_field needs label_field"),
        ("--kafka 127.0.0.1:1 --label-field y --label-topic liquid-lessons", "choose another name"),
        ("--kafka 127.0.0.1:1 --kafka-msk-region eu-west-1", "OAUTHBEARER"),
        ("--default-label false", "must be set together"),
        ("--default-label false --label-after soon", "such as 90s"),
        ("--start-from missing.liquid", "cannot start from missing.liquid"),
        ("--kafka 127.0.0.1:port", "HOST:PORT"),
        ("--port many", "port: "),
        ("--mechanism-options {k:2}", "mechanism_options: "),
        ("--config missing.toml", "missing.toml"),
    ],
)
def test_invalid_setting_prints_one_error_line_without_secrets(flags, expected_message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["serve", *flags.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert expected_message in line
    assert "sesame" not in line


def test_unknown_config_key_or_mechanism_option_raises(tmp_path, start_service):
    (tmp_path / "liquid.toml").write_text("prot = 1")
    with pytest.raises(ValueError, match="prot: Extra"):
        Settings.from_sources(config=str(tmp_path / "liquid.toml"))
    with pytest.raises(ValueError, match=r"does not fit the mechanism kbat.*'kk'"):
        start_service(mechanism="kbat", mechanism_options={"kk": 1})


def test_anonymous_access_beyond_loopback_requires_allow_anonymous():
    assert Settings().is_anonymous_allowed
    assert not Settings(host="0.0.0.0", teach_token="t").is_anonymous_allowed
    assert Settings(host="0.0.0.0", allow_anonymous=True).is_anonymous_allowed


@pytest.mark.parametrize("arguments", [["--help"], ["serve", "--help"]])
def test_help_imports_no_slow_modules(arguments):
    script = f"""
import contextlib, sys
from liquid_service.cli import main
with contextlib.suppress(SystemExit):
    main({arguments})
print({{"numpy", "pyarrow", "kafka", "liquid_stream"}} & sys.modules.keys())"""
    output = run_command(sys.executable, "-c", script)
    assert output.startswith("usage: liquid-stream")
    assert output.endswith("set()\n")


def test_docs_list_every_setting():
    page = (REPOSITORY_ROOT / "docs" / "settings.md").read_text()
    documented_names = re.findall(r"^\| `(\w+)` \|", page, re.MULTILINE)
    assert sorted(documented_names) == sorted(Settings.model_fields)
