"""Gramarye's entry point."""

import importlib
import sys
from pathlib import Path


def main() -> int:
    # Installed, this tree sits under gramarye/; its packages keep the one spelling that plugins import.
    sys.path.insert(0, str(Path(__file__).resolve().parent))
    return int(importlib.import_module("modules.cli.main").main(sys.argv[1:]))


if __name__ == "__main__":
    sys.exit(main())
