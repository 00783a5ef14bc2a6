"""Which projector a GGUF model gets, and what is said when it gets none."""

import pytest

from modules.models.downloads.projector_names import projectors_for
from modules.models.inspection.projector import with_projector_tried
from modules.models.locate import list_models
from tests.support.model_files import LFS_POINTER, SHAPES, cut, planner_in, report_on, write_files, write_folder
from tests.support.vision_ggufs import write_language_model, write_projector


def write_all(folder, files):
    """A name may be followed by the name in the file's header."""
    for entry in files.split():
        name, _, own_name = entry.partition("=")
        (write_projector if "mmproj" in name else write_language_model)(folder / name, name=own_name or None)
    return folder / files.split()[0].partition("=")[0]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ("seer-4b-Q4_K_M.gguf seer-4b-Q8_0.gguf mmproj-BF16.gguf mmproj-F16.gguf mmproj-F32.gguf", "mmproj-F16.gguf"),
        ("ggml-model-q4_k.gguf mmproj-model-f16.gguf", "mmproj-model-f16.gguf"),
        ("seer-4b.gguf seer-14b.gguf mmproj-seer-14b-f16.gguf seer-4b.mmproj-Q8_0.gguf", "seer-4b.mmproj-Q8_0.gguf"),
        ("seer-4b-it.gguf mmproj-seer-4b-f16.gguf mmproj-seer-4b-it-f32.gguf", "mmproj-seer-4b-it-f32.gguf"),
        ("acme_Seer-4B-tuned.i1-IQ4_XS.gguf other-7b.gguf mmproj-seer-4b-f16.gguf", "mmproj-seer-4b-f16.gguf"),
        ("a.gguf=Seer-4B b.gguf mmproj-F16.gguf=Other-4B mmproj-F32.gguf=Seer_4b", "mmproj-F32.gguf"),
        ("Q8_0/seer-Q8_0.gguf mmproj-F16.gguf", "mmproj-F16.gguf"),
        ("seer.gguf mmproj/mmproj-F16.gguf", "mmproj/mmproj-F16.gguf"),
        ("mine/seer.gguf mmproj-F16.gguf", None),
    ],
)
def test_the_projector_is_found(tmp_path, files, expected):
    report = report_on(write_all(tmp_path, files))
    assert (report.error, report.warnings) == (None, ())
    assert (report.sees, report.projector) == (bool(expected), expected and tmp_path / expected)


def test_among_several_models_nothing_is_guessed_and_a_setting_decides(tmp_path):
    path = write_all(tmp_path, "a.gguf b.gguf mmproj-F16.gguf")
    projector = tmp_path / "mmproj-F16.gguf"
    assert list_models(tmp_path) == ["a.gguf", "b.gguf"]
    unsure, off = report_on(path), report_on(path, mmproj="None")
    assert "nothing shows which of the models there it belongs to" in unsure.warnings[0]
    assert (unsure.sees, off.sees, off.warnings, "--mmproj none" in off.why_blind) == (False, False, (), True)
    for choice in (projector.name, str(projector)):
        named = report_on(path, mmproj=choice)
        assert (named.projector, named.warnings) == (projector, ())
        assert named.memory.needed_bytes == off.memory.needed_bytes + projector.stat().st_size
    assert "There is no projector named slip.gguf" in report_on(path, mmproj="slip.gguf").why_blind
    assert "is not a projector: its architecture is llama" in report_on(path, mmproj="b.gguf").why_blind
    write_projector(projector, width=32)
    assert report_on(path).warnings == ()  # It is plainly another model's.


def test_a_link_to_a_model_finds_the_projector_beside_its_target(tmp_path):
    (tmp_path / "link.gguf").symlink_to(write_all(tmp_path / "elsewhere", "seer.gguf mmproj-F16.gguf"))
    assert report_on(tmp_path / "link.gguf").projector == tmp_path / "elsewhere/mmproj-F16.gguf"


OLD = {"general.type": None, "clip.vision.projection_dim": 768}
SOUND = {"clip.has_vision_encoder": None, "clip.has_audio_encoder": True}
FAULTS = {
    "truncated": (lambda path: cut(write_projector(path)), "is truncated"),
    "pointer": (lambda path: path.write_text(LFS_POINTER), "is a Git LFS pointer"),
    "broken link": (lambda path: path.symlink_to("gone"), "is a broken link"),
    "sound": (lambda path: write_projector(path, metadata=SOUND), "only one for sound"),
    "width": (lambda path: write_projector(path, width=48), "its embeddings are 48 wide, and this model's 64"),
    "old width": (lambda path: write_projector(path, width=48, metadata=OLD), "this model's embeddings are 64 wide"),
    "family": (lambda path: write_projector(path, metadata={"clip.projector_type": "pixtral"}), "lacks the token"),
    "axes": (lambda path: write_projector(path, "qwen2vl_merger"), "needs several position axes"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_projector_is_a_warning_and_gives_way_to_a_sound_one(tmp_path, fault):
    write, cause = FAULTS[fault]
    write(tmp_path / "mmproj-F16.gguf")
    report = report_on(path := write_language_model(tmp_path / "seer.gguf"))
    assert (report.error, report.sees, report.projector_bytes) == (None, False, 0)
    assert report.warnings == (f"The model cannot see pictures. {report.why_blind}",)
    assert cause in report.why_blind
    other = write_projector(tmp_path / "mmproj-F32.gguf", metadata=OLD)
    assert (report_on(path).projector, report_on(path).warnings) == (other, ())


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"metadata": {"clip.projector_type": "future"}}, "unknown projector type: future"),
        ({"shapes": {"mm.model.fc.weight": (64, 7)}}, "a trial crashed"),
    ],
)
@pytest.mark.slow
def test_what_only_llama_cpp_can_tell_is_found_in_a_child_process(tmp_path, fault, cause):
    write_projector(tmp_path / "mmproj-F16.gguf", **fault)
    by_headers = report_on(path := write_language_model(tmp_path / "seer.gguf"))
    tried = with_projector_tried(by_headers)
    assert (by_headers.sees, tried.sees, tried.projector, tried.error) == (True, False, None, None)
    assert cause in tried.warnings[0]
    assert tried.memory.needed_bytes == report_on(path, mmproj="none").memory.needed_bytes


def test_a_saved_path_works_from_any_folder(tmp_path, monkeypatch):
    write_all(tmp_path, "a.gguf side/mmproj-F16.gguf")
    monkeypatch.chdir(tmp_path)
    (planner := planner_in(tmp_path)).save("a.gguf", {"mmproj": "side/mmproj-F16.gguf"})
    assert planner.saved_for("a.gguf") == {"mmproj": str(tmp_path / "side/mmproj-F16.gguf")}


@pytest.mark.parametrize(
    ("names", "in_a_repository", "in_a_bucket"),
    [
        ("x-Q4_0.gguf x-UD-Q2_K_XL.gguf mmproj-F32.gguf mmproj-F16.gguf", "mmproj-F16.gguf", "mmproj-F16.gguf"),
        ("x-2b.gguf x-8b.gguf mmproj-x-8b-f16.gguf", None, None),
        ("x-2b.gguf y-8b.gguf mmproj-F16.gguf", "mmproj-F16.gguf", None),
        ("x-2b.gguf mmproj-audio-x-2b-f16.gguf mmproj-vision-x-2b-f32.gguf", *["mmproj-vision-x-2b-f32.gguf"] * 2),
        ("mmproj-F32.gguf mmproj-F16.gguf", None, None),
    ],
)
def test_the_projector_is_chosen_from_a_listing(names, in_a_repository, in_a_bucket):
    model, *_ = names = names.split()
    found = [next(iter(projectors_for(model, names, is_one_repository=flag)), None) for flag in (True, False)]
    assert found == [in_a_repository, in_a_bucket]


def test_a_folder_sees_if_it_has_a_vision_tower_and_a_processor(tmp_path):
    config = {"model_type": "idefics3", "architectures": ["Idefics3ForConditionalGeneration"], "vision_config": {}}
    processor, tower = {"preprocessor_config.json": {}}, {"model.vision_model.post_layernorm.weight": (8,)}
    text_only = report_on(write_folder(tmp_path / "text", files=processor, **config))
    assert (text_only.error, text_only.sees, text_only.warnings) == (None, False, ())
    bare = report_on(folder := write_folder(tmp_path / "whole", SHAPES | tower, **config))
    assert (bare.sees, "has no preprocessor_config.json" in bare.warnings[0]) == (False, True)
    assert report_on(write_files(folder, processor)).sees
