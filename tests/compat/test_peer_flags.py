import pytest

from loaders.registry import Registry
from modules.cli.flags import parse_arguments
from modules.cli.launch_plan import plan_launch
from modules.cli.main import main
from modules.compat.flags import translate
from tests.support.extensions import write_extension

REGISTRY = Registry()


def parse(line):
    flags = vars(parse_arguments(line.split(), REGISTRY))
    return flags, [warning.split()[0] for warning in flags.pop("warnings")]


@pytest.mark.parametrize(
    ("theirs", "ours", "ignored"),
    [
        (
            "--n-gpu-layers 128 --load-in-4bit --use_double_quant --no_flash_attn",
            "--gpu-layers 128 --load-in-4bit --use-double-quant",
            "--no_flash_attn",
        ),
        ("--n_batch 512 --listen --tensor_split=60,40 --mlock", "--listen", "--n_batch --tensor_split --mlock"),
        ("--extra-flags --listen --top-p 0.9 --gpu-layers-draft -1", "", "--extra-flags --top-p --gpu-layers-draft"),
        ("--cache_4bit --max_seq_len 4096", "--cache-type q4 --ctx-size 4096", ""),
        ("--gpu-memory 10GiB 3584MiB --cpu-memory=32", "--gpu-memory 10,3.5 --cpu-memory 32", ""),
        ("--loader TensorRT-LLM", "", "--loader"),
        ("--loader ExLlamav2_HF --gpu-memory 1,2", "--loader ExLlamav2_HF --gpu-memory 1,2", ""),
        ("--auto-devices --wbits 4 inspect x", "inspect x", "--auto-devices --wbits"),
    ],
)
def test_their_flags_are_translated_or_ignored(theirs, ours, ignored):
    assert parse(theirs) == (parse(ours)[0], ignored.split())


@pytest.mark.parametrize("line", ["--lisen", "--ctx-sise 9", "--flash-atn", "--mlock 3", "--n_batch 1 2", "mlock"])
def test_a_typo_still_fails(line):
    with pytest.raises(SystemExit, match="2"):
        parse(line)


@pytest.mark.parametrize(
    "flag",
    [
        "gradio-auth",
        "gradio-auth-path",
        "api-key",
        "admin-key",
        "share",
        "public-api",
        "ssl-keyfile",
        "subpath",
        "multi-user",
        "extensions",
    ],
)
def test_a_flag_for_access_is_never_ignored(flag):
    assert translate([f"--{flag}", "x"], ()) == ([f"--{flag}", "x"], [])


def test_a_flag_that_a_plugin_declares_is_its_own():
    assert translate(["--batch-size", "8"], {"--batch-size"}) == (["--batch-size", "8"], [])


def test_the_warning_is_printed_once(capsys, tmp_path):
    arguments = ["--mlock", "import", str(tmp_path / "missing")]
    assert plan_launch(arguments) == {"flags": [], "extras": []}
    main(arguments)
    assert capsys.readouterr().err.count("Warning: --mlock is ignored") == 1


def test_an_import_names_the_extensions_and_keeps_those_that_exist_here_in_the_flags(capsys, tmp_path):
    for name in ("long_replies", "silero_tts", "openai"):
        write_extension(tmp_path / "webui" / "user_data", name, "")
    (tmp_path / "webui" / "user_data" / "characters").mkdir()
    (tmp_path / "webui" / "user_data" / "CMD_FLAGS.txt").write_text("--extensions openai silero_tts long_replies")
    assert main(["import", str(tmp_path / "webui"), "--user-data-dir", str(tmp_path / "data")]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    for words in ("are not imported: silero_tts.", "Extensions tab: long_replies.", "--extensions long_replies"):
        assert words in printed
    assert not (tmp_path / "data" / "extensions").exists()
