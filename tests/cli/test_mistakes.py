"""A mistake on the command line gets one line, exit status 2 and, where there is one, the nearest right word."""

import shlex
import sys

import pytest

import start
from environment import Environment
from loaders.registry import Registry
from modules.cli.flags import parse_arguments

REGISTRY = Registry()
EXTRACT = "extract in.csv --prompt x --schema s.json --out o.csv"


def the_error(raised, captured):
    assert (raised.value.code, captured.out) == (2, "")
    (line,) = captured.err.splitlines()
    assert line.startswith("Error: ")
    return line.removeprefix("Error: ")


@pytest.fixture
def error_for(capsys):
    def parse(line):
        with pytest.raises(SystemExit) as raised:
            parse_arguments(shlex.split(line), REGISTRY)
        return the_error(raised, capsys.readouterr())

    return parse


@pytest.mark.parametrize(
    ("line", "suggestion"),
    [
        ("--port 7860", "--listen-port"),
        ("--listen --prot=7860", "--listen-port"),
        ("--host 0.0.0.0", "--listen-host"),
        ("--n-ctx 4096", "--ctx-size"),
        ("--ctx_size 4096", "--ctx-size"),
        ("--max-model-len 4096", "--ctx-size"),
        ("-c 4096", "--ctx-size"),
        ("-ngl 99", "--gpu-layers"),
        ("--modle x", "--model"),
        ("-model x", "--model"),
        ("—model x", "--model"),
        ("--api-keys a", "--api-key"),
        ("--no-webui", "--nowebui"),
        ("--auth a:b", "--gradio-auth"),
        ("--lora a b --4bit", "--load-in-4bit"),
        ("--ssl-cert a.pem", "--ssl-certfile"),
        ("--key a", "--api-key or --admin-key"),
        ("--timeout 5", "--idle-timeout, --drain-timeout, --stall-timeout or --ray-timeout"),
        ("grammar g.gbnf", "grammar check"),
        ("-help", "--help"),
        ("listen", "--listen"),
        ("dowload x", "download"),
        ("--verbose pull x", "download"),
        ("--download x", "download"),
        ("grammar chek g.gbnf", "check"),
        ("grammar check g.gbnf --txt a", "--text"),
        ("download x --trust-remote", "--trust-remote-code"),
        ("convert x --output y", "--out"),
        ("inspect x --jsno", "--json"),
        ("import x --dryrun", "--dry-run"),
        ("extract in.csv --promt x", "--prompt"),
        ("convert x --quant q4", "q4_k_m"),
        ("--dtype flaot16", "float16"),
        (f"{EXTRACT} --format json-schema", "json_schema"),
        ("--instal ray", "--install, a flag of scripts/start.py"),
        *((line, None) for line in ("--seed 1", "--temp 1", "--log-dir x", "--version", "--no-share", "--config x")),
        *((line, None) for line in ("serve", "model.gguf", "download x --port 1", "--gpu-id 0", "-x")),
    ],
)
def test_the_nearest_right_word_is_suggested_and_nothing_unrelated(error_for, line, suggestion):
    assert error_for(line).partition(" Did you mean ")[2] == (f"{suggestion}?" if suggestion else "")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--port 7860", "--port is not a flag of the server. Did you mean --listen-port?"),
        ("--api-keys=secret", "--api-keys is not a flag of the server. Did you mean --api-key?"),
        ("grammar check g --json", "--json is not a flag of grammar check. It is a flag of inspect."),
        ("download --model x", "--model is not a flag of download. Give the model without a flag."),
        ("--listen 0.0.0.0", "--listen takes no value. '0.0.0.0' is not a subcommand."),
        ("--model My Model", "--model takes one value. 'Model' is not a subcommand."),
        ("--listen-port", "argument --listen-port: expected one argument"),
        ("--model --listen", "argument --model: expected one argument"),
        ("--listen-port http", "argument --listen-port: must be a whole number from 0 to 65535, not 'http'."),
        ("--threads=-2", "argument --threads: must be a whole number from 0 to 1024, not '-2'."),
        ("convert x --quant int3", "argument --quant: must be f16, q8_0 or q4_k_m, not 'int3'."),
        ("download", "the following arguments are required: model"),
        ("grammar", "the following arguments are required: {check}"),
        ("download a 'b\nc'", "unrecognized arguments: b c"),
        (f"{EXTRACT} --grammar g", "argument --grammar: not allowed with argument --schema"),
    ],
)
def test_the_line_names_the_mistake(error_for, line, expected):
    assert error_for(line) == expected


@pytest.mark.parametrize(
    ("line", "name", "value"),
    [
        ("--gpu-layers -1", "gpu_layers", -1),
        ("--model import", "model", "import"),
        ("--extensions a download", "extensions", ["a", "download"]),
        ("convert x --quant Q4_K_M", "quant", "q4_k_m"),
        ("grammar check g --text '-a b' --text=--c --text -1.5", "text", ["-a b", "--c", "-1.5"]),
        ("inspect -- -odd", "model", "-odd"),
    ],
)
def test_a_value_is_not_taken_for_a_mistake(line, name, value):
    assert getattr(parse_arguments(shlex.split(line), REGISTRY), name) == value


@pytest.mark.parametrize(("line", "suggestion"), [("--port 7860", "--listen-port"), ("--install llama", "llama-cpp")])
@pytest.mark.slow
def test_the_start_script_answers_in_the_same_way(monkeypatch, capfd, line, suggestion):
    environment = Environment()
    environment.python = sys.executable
    monkeypatch.setattr(start, "Environment", lambda: environment)
    monkeypatch.setattr(start, "install_base", lambda _: None)
    monkeypatch.setattr(sys, "argv", ["start.py", *line.split()])
    with pytest.raises(SystemExit) as raised:
        start.main()
    assert the_error(raised, capfd.readouterr()).endswith(f"Did you mean {suggestion}?")
