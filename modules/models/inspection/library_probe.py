"""A script that asks a back end what it supports. `libraries.py` runs it in a child process.

It reads `[function, *arguments]` as JSON from stdin, and prints the result as JSON.
"""

# ruff: noqa: PLC0415  # Each question imports only the library that it asks.

import ctypes
import json
import os
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from typing import Any

_ERROR_LEVEL = 4  # GGML_LOG_LEVEL_ERROR.


def transformers_support() -> dict[str, Any]:
    from transformers.models.auto import modeling_auto
    from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

    model_types = {
        name.removeprefix("MODEL_FOR_").removesuffix("_MAPPING_NAMES"): list(table)
        for name, table in vars(modeling_auto).items()
        if name.startswith("MODEL_") and name.endswith("_MAPPING_NAMES")
    }
    methods = [name.removesuffix("_4bit") for name in AUTO_QUANTIZER_MAPPING]  # bitsandbytes is listed by its bits.
    return {"model_types": model_types, "quantization_methods": methods}


def build_with_transformers(config: dict[str, Any], is_generator: bool) -> dict[str, Any]:
    """Builds the model on torch's meta device, where its weights have shapes but take no memory."""
    import torch
    from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForImageTextToText
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    is_causal = config["model_type"] in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    generator_class = AutoModelForCausalLM if is_causal else AutoModelForImageTextToText
    auto_class: Any = generator_class if is_generator else AutoModel
    try:
        with torch.device("meta"):
            parsed = AutoConfig.for_model(**config)
            model = auto_class.from_config(parsed, attn_implementation="eager", trust_remote_code=False)
    except ImportError:  # A missing package is no fault of the config, and the answer must not be saved.
        raise
    except Exception as error:  # Each architecture refuses a bad value with an error of its own.
        return {"shapes": {}, "error": " ".join(str(error).split())[:300] or type(error).__name__}
    return {"shapes": {name: list(weight.shape) for name, weight in model.named_parameters()}, "error": None}


def llama_cpp_support(architecture: str, is_cuda_build: bool) -> dict[str, Any]:
    """llama.cpp cannot list its architectures, so this tries to load a GGUF file that holds only the name of one."""
    if is_cuda_build:  # The wheel has no CUDA runtime. As in a worker, torch loads its own first.
        import torch  # noqa: F401
    import gguf
    import llama_cpp

    log: list[bytes] = []
    on_log = llama_cpp.llama_log_callback(lambda _level, text, _data: log.append(text))
    llama_cpp.llama_log_set(on_log, ctypes.c_void_p(0))
    llama_cpp.llama_backend_init()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "empty.gguf")
        with closing(gguf.GGUFWriter(path, architecture)) as writer:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
        llama_cpp.llama_model_load_from_file(os.fsencode(path), llama_cpp.llama_model_default_params())
    llama_cpp.llama_log_set(llama_cpp.llama_log_callback(), ctypes.c_void_p(0))  # `on_log` is about to be freed.
    is_unknown = b"unknown model architecture" in b"".join(log)
    return {"knows_architecture": not is_unknown, "num_tensor_types": llama_cpp.GGML_TYPE_COUNT}


def open_projector(path: str, _version: str, is_cuda_build: bool) -> dict[str, Any]:
    """Loading a projector builds its graph, which is where llama.cpp aborts on tensors of the wrong shape."""
    if is_cuda_build:
        import torch  # noqa: F401
    import llama_cpp
    from llama_cpp import mtmd_cpp

    log: list[bytes] = []
    on_log = llama_cpp.llama_log_callback(lambda level, text, _data: log.extend([text] * (level == _ERROR_LEVEL)))
    mtmd_cpp.mtmd_helper_log_set(on_log, ctypes.c_void_p(0))
    llama_cpp.llama_backend_init()
    params = mtmd_cpp.mtmd_context_params_default()
    params.use_gpu, params.n_threads = False, 1
    no_model: Any = None
    context = mtmd_cpp.mtmd_init_from_file(os.fsencode(path), no_model, params)
    mtmd_cpp.mtmd_helper_log_set(llama_cpp.llama_log_callback(), ctypes.c_void_p(0))
    if context:
        mtmd_cpp.mtmd_free(context)
        return {"refusal": None}
    cause = " ".join(b" ".join(log[:1]).decode(errors="replace").split()) or "it gave no reason"
    if "alloc" in cause:  # No fault of the file, so the answer must not be saved.
        raise MemoryError(cause)
    return {"refusal": cause}


def answer(request: str) -> dict[str, Any]:
    name, *arguments = json.loads(request)
    result: dict[str, Any] = globals()[name](*arguments)
    return result


if __name__ == "__main__":
    with os.fdopen(os.dup(1), "w") as output:
        os.dup2(2, 1)  # What a library prints must not mix with the answer.
        json.dump(answer(sys.stdin.read()), output)
