"""The declarations of the ExLlama loaders. They import no back end."""

from modules.contracts.loader import LoaderSpec

EXLLAMA_SPECS: tuple[LoaderSpec, ...] = ()
