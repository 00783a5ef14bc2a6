"""Sets up .venv and runs every check: ruff, mypy, import-linter and the tests. Other arguments go to pytest."""

import argparse
import os
import shutil
import subprocess
import sys

from back_ends import install_base, install_extra
from environment import Environment
from exllama import install_sources

_QUICK_TESTS = "not (browser or model or cluster or packaging or gpu or slow)"
_AXE = "axe-core@4.14.1"


def install_browser_tools(environment: Environment, tools: list[str]) -> None:
    if not any(map(shutil.which, ("chromium-headless-shell", "chromium"))):
        fetch = [str(environment.python), "-m", "playwright", "install", "chromium"]
        environment.ensure("chromium", tools, lambda: not subprocess.call(fetch), "Or put chromium on the PATH.")
    npm, folder = shutil.which("npm"), environment.folder / "axe-core"

    def install_axe() -> bool:
        options = ["--prefix", str(folder), "--ignore-scripts", "--no-save", "--no-audit", "--no-fund"]
        folder.mkdir(exist_ok=True)
        return npm is not None and not subprocess.call([npm, "install", *options, _AXE])

    environment.ensure(folder.name, [_AXE], install_axe, "It needs Node.js's npm on the PATH, which --quick does not.")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--quick", action="store_true", help=f"run only the tests that are {_QUICK_TESTS}")
    flags, pytest_arguments = parser.parse_known_args()
    selection = ["-m", _QUICK_TESTS] if flags.quick else []
    environment = Environment()
    install_base(environment)
    tools = environment.project["dependency-groups"]["check"]
    environment.ensure("check-tools", tools, lambda: environment.pip_install(*tools), "Check the connection.")
    install_extra(environment, "llama-cpp")
    install_sources(environment)
    python = str(environment.python)
    if not flags.quick:
        install_browser_tools(environment, tools)
    checks = {
        "ruff": [python, "-m", "ruff", "check"],
        "ruff format": [python, "-m", "ruff", "format", "--check"],
        "mypy": [python, "-m", "mypy"],
        "import-linter": [str(environment.python.with_name("lint-imports"))],
    }
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # Tiny models gain nothing from threads, and two tests run at once.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Or each of the tests' many processes compiles the source anew.
    # They run beside the tests, and with the lowest priority, so that they take the moments in which a core is idle.
    nice = ["nice", "-n", "19"] if shutil.which("nice") else []
    running = {
        name: subprocess.Popen(nice + command, cwd=environment.root, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        for name, command in checks.items()
    }
    print("==> pytest", flush=True)
    tests = [python, "-m", "pytest", "-n", "2", *selection, *pytest_arguments]
    failed = ["pytest"] if subprocess.call(tests, cwd=environment.root) else []
    for name, process in running.items():
        print(f"==> {name}", flush=True)
        sys.stdout.buffer.write(process.communicate()[0])
        if process.returncode:
            failed.append(name)
    print(f"Failed: {', '.join(failed)}" if failed else "All checks passed.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
