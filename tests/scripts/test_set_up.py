"""What the scripts ask of pip. The real installs are what check.py has just done."""

import shutil

import pytest
from packaging.requirements import Requirement

import back_ends
from environment import ROOT, Environment


class RecordingEnvironment(Environment):
    def __init__(self, root, has_prebuilt=True):
        for name in ("pyproject.toml", "requirements.txt"):
            shutil.copy(ROOT / name, root)
        super().__init__(root)
        self.folder.mkdir()
        self.has_prebuilt = has_prebuilt
        self.calls = []

    def create(self):
        self.calls.append("create")

    def pip_install(self, *arguments, variables=None):
        self.calls.append(" ".join(arguments))
        return self.has_prebuilt or "https://" not in self.calls[-1]

    def ask(self, code):
        return "2.9.0 12.8 cp312"


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    monkeypatch.delenv("GRAMARYE_BUILD_FROM_SOURCE", raising=False)
    monkeypatch.setattr(back_ends.platform, "system", lambda: "Linux")
    monkeypatch.setattr(back_ends, "driver_cuda_version", lambda: None)
    return monkeypatch


def test_pip_runs_again_only_when_the_pins_change(tmp_path):
    environment = RecordingEnvironment(tmp_path)
    for _ in range(2):
        back_ends.install_base(environment)
    assert environment.calls.count("-r requirements.txt") == 1
    environment.pins.write_text("lark==1.3.0")
    back_ends.install_base(environment)
    assert environment.calls.count("-r requirements.txt") == 2


@pytest.mark.parametrize(("cuda", "flavour"), [(None, "cpu"), ((12, 8), "cu125"), ((13, 1), "cu130")])
def test_llama_cpp_comes_prebuilt_for_the_driver(tmp_path, machine, cuda, flavour):
    machine.setattr(back_ends, "driver_cuda_version", lambda: cuda)
    environment = RecordingEnvironment(tmp_path)
    back_ends.install_extra(environment, "llama-cpp")
    (call,) = environment.calls
    assert f"/whl/{flavour} " in call
    assert "--only-binary" in call


def test_llama_cpp_is_built_when_there_is_no_wheel(tmp_path):
    environment = RecordingEnvironment(tmp_path, has_prebuilt=False)
    back_ends.install_extra(environment, "llama-cpp")
    assert environment.calls[1:] == ["llama-cpp-python==0.3.38"]


def test_exllama_needs_a_gpu_and_a_wheel_that_matches_torch(tmp_path, machine):
    environment = RecordingEnvironment(tmp_path)
    with pytest.raises(SystemExit, match="needs an NVIDIA GPU"):
        back_ends.install_extra(environment, "exllamav2")
    machine.setattr(back_ends, "driver_cuda_version", lambda: (12, 8))
    back_ends.install_extra(environment, "exllamav2")
    assert "/v0.3.2/exllamav2-0.3.2%2Bcu128.torch2.9.0-cp312-cp312-" in environment.calls[0]


def test_every_dependency_is_pinned_within_its_range():
    environment = Environment()
    pins = dict(line.split("==") for line in environment.pins.read_text().splitlines() if "==" in line)
    for requirement in map(Requirement, environment.project["project"]["dependencies"]):
        assert pins[requirement.name] in requirement.specifier
