"""Spares Gradio's import the two jobs that take half of its time and that this server has no use for."""

import builtins
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any


@contextmanager
def lean_gradio_import() -> Iterator[None]:
    """Counts for whoever imports it first within the block: the page or an extension."""
    finder = _Finder()
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)


class _WithoutStubs(SourceFileLoader):
    """For each component's class, Gradio parses its source and rewrites a .pyi file in its own folder."""

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        vars(module)["create_or_modify_pyi"] = lambda *_: None


class _WithoutMcpServer(SourceFileLoader):
    """Gradio imports mcp, where it is installed, for a server that we leave off. It copes with the lack of it."""

    def exec_module(self, module: ModuleType) -> None:
        def refuse_mcp(name: str, *rest: Any, **options: Any) -> ModuleType:
            if name.partition(".")[0] == "mcp":
                raise ImportError(name)
            return __import__(name, *rest, **options)

        # For this module alone, and only while it is imported: an extension may be importing mcp on another thread.
        own_builtins = vars(module)["__builtins__"] = vars(builtins) | {"__import__": refuse_mcp}
        super().exec_module(module)
        own_builtins["__import__"] = __import__


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, _: ModuleType | None = None, /) -> ModuleSpec | None:
        loader = {"gradio.component_meta": _WithoutStubs, "gradio.mcp": _WithoutMcpServer}.get(name)
        spec = PathFinder.find_spec(name, path) if loader else None
        if loader and spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = loader(name, spec.loader.path)
        return spec
