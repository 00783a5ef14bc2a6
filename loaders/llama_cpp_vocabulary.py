"""A GGUF model's tokenizer."""

import ctypes

import llama_cpp

from modules.contracts.generation import ChatFormat
from modules.contracts.vocabulary import Vocabulary

_SPECIAL = llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN


class GgufTokenizer:
    """Points into the model, and must not outlive it."""

    def __init__(self, model: llama_cpp.llama_model_p) -> None:
        self._model = model
        vocab = llama_cpp.llama_model_get_vocab(model)
        if vocab is None:
            raise ValueError("the GGUF file holds no vocabulary")
        self._vocab = vocab

    def tokenize(self, text: str, add_special: bool = False) -> list[int]:
        data = text.encode()
        size = len(data) + 8
        while True:
            buffer = (llama_cpp.llama_token * size)()
            count = llama_cpp.llama_tokenize(self._vocab, data, len(data), buffer, size, add_special, True)
            if count >= 0:
                return list(buffer[:count])
            size = -count

    def vocabulary(self) -> Vocabulary:
        token_ids = range(llama_cpp.llama_vocab_n_tokens(self._vocab))
        attributes = [llama_cpp.llama_vocab_get_attr(self._vocab, token_id) for token_id in token_ids]
        special = {token_id: self._name(token_id) for token_id in token_ids if attributes[token_id] & _SPECIAL}
        unused = {token_id for token_id in token_ids if attributes[token_id] & llama_cpp.LLAMA_TOKEN_ATTR_UNUSED}
        textless = special.keys() | unused | self._suppressed_ids()
        bos_id = llama_cpp.llama_vocab_bos(self._vocab)
        return Vocabulary(
            token_bytes=[b"" if token_id in textless else self._piece(token_id) for token_id in token_ids],
            special_tokens=special,
            stop_ids=frozenset(i for i in token_ids if llama_cpp.llama_vocab_is_eog(self._vocab, i)),
            num_embeddings=len(token_ids),
            bos_id=bos_id if bos_id in token_ids else None,
            wants_bos=llama_cpp.llama_vocab_get_add_bos(self._vocab),
        )

    def chat_format(self) -> ChatFormat:
        template, for_tools = (llama_cpp.llama_model_chat_template(self._model, name) for name in (None, b"tool_use"))
        named_ids = {
            "bos_token": llama_cpp.llama_vocab_bos(self._vocab),
            "eos_token": llama_cpp.llama_vocab_eos(self._vocab),
        }
        token_ids = range(llama_cpp.llama_vocab_n_tokens(self._vocab))  # Any other id would throw in C++.
        return ChatFormat(
            template=template.decode(errors="replace") if template else None,
            tool_template=for_tools.decode(errors="replace") if for_tools else None,
            special_tokens={name: self._name(i) for name, i in named_ids.items() if i in token_ids},
            wants_bos=llama_cpp.llama_vocab_get_add_bos(self._vocab),
        )

    def _name(self, token_id: int) -> str:
        return self._piece(token_id).decode(errors="replace")

    def _piece(self, token_id: int, size: int = 64) -> bytes:
        buffer = ctypes.create_string_buffer(size)
        length = llama_cpp.llama_token_to_piece(self._vocab, token_id, buffer, size, 0, True)
        return buffer.raw[:length] if length >= 0 else self._piece(token_id, -length)

    def _suppressed_ids(self) -> set[int]:
        count = ctypes.c_int32(0)
        token_ids = llama_cpp.llama_vocab_get_suppress_tokens(self._vocab, ctypes.pointer(count))
        return set(token_ids[: count.value]) if token_ids else set()
