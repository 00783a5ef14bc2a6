"""Where the model is, and what downloads leave in its place."""

import codecs
import json
import os
import pickle
import zipfile
from pathlib import Path

import pytest

from modules.contracts.errors import ErrorCode
from tests.support.model_files import (
    CONFIG,
    LFS_POINTER,
    SHAPES,
    cut,
    report_on,
    write_adapter,
    write_files,
    write_folder,
    write_gguf,
    write_safetensors,
    write_shards,
)


def message_of(path, **settings):
    return report_on(path, **settings).error.message


@pytest.mark.parametrize("name", ["", "config.json", "model.safetensors", "tokenizer.json"])
def test_a_file_of_a_model_stands_for_its_folder(name, tmp_path):
    report = report_on(write_folder(tmp_path) / name)
    assert (report.path, report.format, report.error, report.warnings) == (tmp_path, "safetensors", None, ())


def test_a_lone_gguf_is_found_among_its_accessories(tmp_path):
    model = write_gguf(tmp_path / "Q4_K_M/m.GGUF")
    write_gguf(tmp_path / "mmproj-F16.gguf", architecture="clip")
    write_files(tmp_path, {"config.json": CONFIG, "Q4_K_M/._m.GGUF": "resource fork", "README.md": "x"})
    assert (report_on(tmp_path).path, report_on(tmp_path).error) == (model, None)


def test_the_named_loader_picks_its_format_from_a_folder_with_both(tmp_path):
    gguf = write_gguf(write_folder(tmp_path) / "m.gguf")
    assert (report_on(tmp_path).path, report_on(tmp_path, "llama.cpp").path) == (tmp_path, gguf)


def test_the_hub_cache_is_read_through_its_links(tmp_path):
    blobs = write_folder(tmp_path / "blobs")
    write_folder(tmp_path / "snapshots/old")
    (snapshot := tmp_path / "snapshots/new").mkdir()
    for blob in blobs.iterdir():
        (snapshot / blob.name).symlink_to(f"../../blobs/{blob.name}")
    report = report_on(write_files(tmp_path, {"refs/main": "new"}))
    assert (report.path, report.error) == (snapshot, None)
    (blobs / "model.safetensors").unlink()
    assert "model.safetensors is a broken link to ../../blobs/model.safetensors" in message_of(snapshot)


def test_a_gguf_is_known_by_its_content(tmp_path):
    assert report_on(write_gguf(tmp_path / "sha256-4d5f")).loader == "llama.cpp"


@pytest.mark.parametrize(
    ("files", "phrase"),
    [
        ({}, "it is empty"),
        ({"notes.txt": "x"}, "no config.json and no GGUF file; it holds notes.txt"),
        ({"config.json": CONFIG}, "has config.json but no weights"),
        ({"inner/config.json": CONFIG}, "inner has config.json but no weights"),
        ({"config.json.txt": CONFIG, "model.safetensors": "x"}, "but it has config.json.txt"),
        ({"model.safetensors": LFS_POINTER, "1_Pooling/config.json": "{}"}, "LFS pointer"),
        ({"tokenizer.model": "x", "7B/params.json": "{}"}, "7B has no config.json: it holds params.json"),
        ({"model_index.json": "{}", "text_encoder/config.json": "{}"}, "a diffusion model"),
        ({"config.json": CONFIG, "model.onnx": "x"}, "in the ONNX format"),
        ({"llama.tar.gz": "x"}, "is an archive. Unpack it"),
        ({"ggml-model-q4_0.bin": "tjgg\3"}, "old GGML format"),
        ({"adapter_model.safetensors": "x"}, "lacks its adapter_config.json"),
        ({"m.gguf.crdownload": "GGUF"}, "unfinished download"),
        ({"m.gguf": "GGUF", "m.gguf.aria2": "x"}, "Let aria2 finish"),
        ({"config.json": CONFIG, "model.safetensors.part": "x"}, "unfinished download"),
        ({"m.gguf-split-b": "x", "m.gguf-split-a": "GGUF"}, "cat m.gguf-split-a m.gguf-split-b > m.gguf"),
        ({"my m.gguf.001": "GGUF", "my m.gguf.002": "x"}, "cat 'my m.gguf.001' 'my m.gguf.002' > 'my m.gguf'"),
        ({"m.gguf.part1of3": "GGUF", "m.gguf.part3of3": "x"}, "Only 2 of 3 can be found"),
        ({f"m.gguf.part{n}of10": "x" for n in range(1, 11)}, "m.gguf.part9of10 m.gguf.part10of10 > m.gguf"),
        ({"a.gguf": "x", "b.gguf": "x"}, "several models: a.gguf, b.gguf"),
    ],
)
def test_a_folder_with_no_model_says_what_it_holds(files, phrase, tmp_path):
    assert phrase in message_of(write_files(tmp_path, files))


def test_metas_original_folder_points_to_the_model_above_it(tmp_path):
    write_folder(tmp_path, files={"original/params.json": "{}", "original/consolidated.00.pth": "x"})
    assert f"one folder up: name {tmp_path} instead" in message_of(tmp_path / "original")
    assert report_on(tmp_path).error is None


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"])
@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        ("", "is empty (0 bytes)"),
        ("\0" * 999, "starts with nothing but zeros"),
        (LFS_POINTER.replace("\n", "\r\n"), "is a Git LFS pointer"),
        ("\ufeff\n <!DOCTYPE html><html>", "is a saved web page"),
        ("Entry not found", "holds a server's reply ('Entry not found')"),
    ],
)
def test_any_file_may_be_a_stand_in(name, content, phrase, tmp_path):
    report = report_on(write_folder(tmp_path, files={name: content}))
    assert (report.error.code, f"{name} {phrase}" in report.error.message) == (ErrorCode.MODEL_INVALID, True)


@pytest.mark.parametrize(
    ("name", "content", "phrase"),
    [
        ("config.json", "[]", "should hold a JSON object"),
        ("config.json", "[" * 100_000, "too deep"),
        ("config.json", b'{"a": "\xe9"}', "not UTF-8"),
        ("config.json", "{}", "names no model_type"),
        ("config.json", codecs.BOM_UTF8 + json.dumps(CONFIG).encode(), "byte order mark"),
        ("config.json", json.dumps(CONFIG).encode("utf-16"), "saved as UTF-16"),
        ("generation_config.json", "{'a': 1}", "generation_config.json is not valid JSON"),
        ("tokenizer.json", '{"model": {"vocab": {"a": 0', "tokenizer.json is not valid JSON"),
        ("tokenizer.json", '{"model": {}}', "holds no tokenizer's vocabulary"),
        ("tokenizer.json", None, "has no usable tokenizer"),
        ("model.safetensors", b"\xff" * 8 + b"{}", "not a safetensors file"),
        ("model.safetensors", b"GGUF\3\0\0\0\1\0", "rename it to end in .gguf"),
        ("model.safetensors", b"\x09" + b"\0" * 7 + b'{"a": 1} ', "damaged header"),
        ("model.safetensors", b"\x09\1" + b"\0" * 6 + b"{", "ends inside its header"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_damaged_file_is_named(name, content, phrase, tmp_path):
    assert phrase in message_of(write_folder(tmp_path, files={name: content}))


def test_fields_stay_filled_in_beside_an_error_and_cross_processes(tmp_path):
    size = (write_folder(tmp_path) / "model.safetensors").stat().st_size
    report = pickle.loads(pickle.dumps(report_on(cut(tmp_path / "model.safetensors", 0.5))))
    assert f"it has {size // 2:,} bytes, but its header describes {size:,}" in report.error.message
    assert (report.format, report.architecture, report.context_length) == ("safetensors", "llama", 4096)
    assert (report.loader, report.template_source) == ("transformers", "tokenizer_config.json")


def test_a_second_fault_is_told_as_well(tmp_path):
    report = report_on(write_folder(tmp_path, files={"model.safetensors": ""}, model_type="llama99"))
    assert "is empty" in report.error.message
    assert ["too new" in warning for warning in report.warnings] == [True]


def test_bytes_after_the_last_tensor_are_refused(tmp_path):
    with (write_folder(tmp_path) / "model.safetensors").open("ab") as file:
        file.write(b"again")
    assert "a resumed download added to it" in message_of(tmp_path)


def test_only_the_files_that_the_loader_opens_count(tmp_path):
    unused = {"consolidated.safetensors": LFS_POINTER, "params.json": "{}", "pytorch_model.bin": LFS_POINTER}
    report = report_on(write_files(write_shards(tmp_path), unused))
    assert (report.error, report.format) == (None, "safetensors")
    assert report.footprint.weight_bytes == sum(file.stat().st_size for file in tmp_path.glob("model-*"))


def test_shards_need_their_index_and_each_other(tmp_path):
    write_files(write_shards(tmp_path), {"model.safetensors.index.json": {"weight_map": {"a": "../x.safetensors"}}})
    assert "names a file outside the model's folder" in message_of(tmp_path)
    write_files(tmp_path, {"model.safetensors.index.json": None})
    assert "nor the list of shards, model.safetensors.index.json" in message_of(tmp_path)
    write_files(tmp_path, {"model-00001-of-00003.safetensors": None})
    assert "missing 1 of the model's 3 shards: model-00001-of-00003.safetensors" in message_of(tmp_path)


def test_weights_alone_ask_for_the_rest_of_the_repository(tmp_path):
    assert "no config.json beside it" in message_of(write_safetensors(tmp_path / "llama.safetensors", SHAPES))


def test_a_pickle_is_never_opened_and_needs_trust(tmp_path):
    write_folder(tmp_path, files={"model.safetensors": None})
    with zipfile.ZipFile(tmp_path / "pytorch_model.bin", "w") as archive:
        archive.writestr("data.pkl", f"cos\nmkdir\n(V{tmp_path / 'ran'}\ntR.")
    assert "add --trust-remote-code" in message_of(tmp_path)
    report = report_on(tmp_path, trust_remote_code=True)
    assert (report.format, report.error, (tmp_path / "ran").exists()) == ("pytorch", None, False)
    cut(tmp_path / "pytorch_model.bin")
    assert "pytorch_model.bin is truncated" in message_of(tmp_path, trust_remote_code=True)


def test_a_training_run_gives_its_model_rather_than_an_adapter(tmp_path):
    write_adapter(tmp_path / "checkpoint-10")
    assert "is a LoRA adapter" in message_of(tmp_path)
    merged = write_folder(tmp_path / "merged")
    assert report_on(tmp_path).path == merged


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "m.gguf")
    assert "not a regular file" in message_of(tmp_path / "m.gguf")


def test_an_unreadable_file_is_named(tmp_path, monkeypatch):
    def refuse(path, *_):  # Permissions do not stop root.
        raise PermissionError(13, "Permission denied", str(path))

    path = write_gguf(tmp_path / "m.gguf")
    monkeypatch.setattr(Path, "open", refuse)
    assert f"{path} cannot be read: Permission denied" in message_of(path)
