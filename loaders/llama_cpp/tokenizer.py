"""A GGUF model's tokenizer, vocabulary and chat template, as llama.cpp gives them."""

import ctypes
import re
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property

import llama_cpp

from modules.contracts.generation import ChatFormat
from modules.contracts.vocabulary import Vocabulary

_SPECIAL = llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN
PIECE_CHARACTERS = 4096


class TextSplitter:
    """Tokenizes a long text in pieces, because llama.cpp takes quadratic time in the number of its special tokens.

    It cuts only at special tokens, which the tokenizer never merges with their neighbours. The token at a cut is
    included in both pieces, since it may strip adjacent white space or decide on a leading space.
    """

    def __init__(self, special_ids: Mapping[str, int]) -> None:
        self._ids = special_ids
        names = sorted((name for name in special_ids if name[:1].strip()), key=len, reverse=True)
        self._special_token = re.compile("|".join(map(re.escape, names)) or "(?!)")

    def tokenize(self, text: str, tokenize_piece: Callable[[str], list[int]]) -> list[int]:
        tokens, start, shared = list[int](), 0, list[int]()
        for cut in (*self._cuts(text), None):
            piece = tokenize_piece(text[start : cut.end() if cut else None])
            if piece[: len(shared)] != shared or tokens[len(tokens) - len(shared) :] != shared:
                return tokenize_piece(text)  # An overlapping special token was matched instead of the one at the cut.
            tokens += piece[len(shared) :]
            if cut:
                start, shared = cut.start(), [self._ids[cut[0]]]
        return tokens

    def _cuts(self, text: str) -> Iterator[re.Match[str]]:
        position = PIECE_CHARACTERS
        while found := self._special_token.search(text, position):
            position = found.end()
            if not self._is_inside_token(text, found.start()):
                yield found
                position += PIECE_CHARACTERS

    def _is_inside_token(self, text: str, position: int) -> bool:
        names = (name for name in self._ids if text[position] in name[1:])
        return any(name in text[max(0, position - len(name) + 1) : position + len(name) - 1] for name in names)


class GgufTokenizer:
    """A GGUF model's tokenizer. It points into the model, and must not outlive it."""

    def __init__(self, model: llama_cpp.llama_model_p) -> None:
        self._model = model
        vocab = llama_cpp.llama_model_get_vocab(model)
        if vocab is None:
            raise ValueError("the GGUF file holds no vocabulary")
        self._vocab = vocab

    def tokenize(self, text: str, add_special: bool = False) -> list[int]:
        if add_special or len(text) <= PIECE_CHARACTERS:
            return self._tokenize_whole(text, add_special)
        return self._splitter.tokenize(text, self._tokenize_whole)

    @cached_property
    def _attributes(self) -> list[int]:
        token_ids = range(llama_cpp.llama_vocab_n_tokens(self._vocab))
        return [llama_cpp.llama_vocab_get_attr(self._vocab, token_id) for token_id in token_ids]

    @cached_property
    def _splitter(self) -> TextSplitter:
        # llama.cpp splits these off before it tokenizes the rest.
        kinds = _SPECIAL | llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED
        token_ids = (token_id for token_id, attribute in enumerate(self._attributes) if attribute & kinds)
        names = {llama_cpp.llama_vocab_get_text(self._vocab, token_id): token_id for token_id in token_ids}
        return TextSplitter({name.decode(errors="replace"): token_id for name, token_id in names.items()})

    def _tokenize_whole(self, text: str, add_special: bool = False) -> list[int]:
        data = text.encode()
        size = len(data) + 8
        while True:
            buffer = (llama_cpp.llama_token * size)()
            count = llama_cpp.llama_tokenize(self._vocab, data, len(data), buffer, size, add_special, True)
            if count >= 0:
                return list(buffer[:count])
            size = -count

    def vocabulary(self) -> Vocabulary:
        attributes, token_ids = self._attributes, range(len(self._attributes))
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
