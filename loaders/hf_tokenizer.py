"""A Hugging Face model folder's tokenizer, with each token's real bytes."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerFast

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.generation import ChatFormat
from modules.contracts.vocabulary import Vocabulary

BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Many chat models end a turn with one of these, yet list only the end of a document as their stop token.
_END_OF_TURN_NAMES = ("<|im_end|>", "<|eot_id|>", "<end_of_turn>", "<|end_of_turn|>")


class HFTokenizer:
    def __init__(
        self,
        folder: Path,
        config: PreTrainedConfig,
        trust_remote_code: bool = False,
        template_override: str | None = None,
    ) -> None:
        """`template_override` is the template that chats will use, so its end-of-turn tokens must stop a reply too."""
        self._tokenizer = _open_tokenizer(folder, trust_remote_code)
        self._backend = self._tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self.definition: dict[str, Any] = json.loads(self._backend.to_str())
        self.pieces: dict[int, str] = {token_id: piece for piece, token_id in self._backend.get_vocab().items()}
        self.added_ids = {token["id"] for token in self.definition["added_tokens"]}
        self.decoder_types = {step["type"] for step in pipeline_steps(self.definition["decoder"])}
        self._template = self._find_template(folder)
        self.stop_ids = self._find_stop_ids(folder, config, f"{self._template or ''}{template_override or ''}")
        self.special_tokens = self._find_special_tokens()
        self.bos_id, self.wants_bos = self._find_bos(config)
        if self._template and self.wants_bos and has_processor(folder):
            self._template = self._with_bos(self._template)

    def tokenize(self, text: str) -> list[int]:
        # The batch call lets other threads run; encode() holds the GIL.
        return list(self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids)

    def chat_format(self) -> ChatFormat:
        by_id = {"bos_token": self.bos_id, "eos_token": next(iter(self.stop_ids), None)}
        names = {name: self.pieces[token_id] for name, token_id in by_id.items() if token_id in self.pieces}
        names |= {name: text for name, text in self._tokenizer.special_tokens_map.items() if isinstance(text, str)}
        templates = self._tokenizer.chat_template
        tool_template = templates.get("tool_use") if isinstance(templates, dict) else None
        declared = getattr(self._tokenizer, "response_template", None)
        response_template = json.dumps(declared) if declared else ""
        return ChatFormat(self._template, names, self.wants_bos, tool_template, response_template=response_template)

    def vocabulary(self, width: int, num_embeddings: int) -> Vocabulary:
        usable = min(width, num_embeddings)  # A sampled token is fed back, so it needs an embedding as well.
        alphabet = _byte_level_alphabet()
        return Vocabulary(
            token_bytes=[self._bytes_of(token_id, alphabet) if token_id < usable else b"" for token_id in range(width)],
            special_tokens=self.special_tokens,
            stop_ids=frozenset(token_id for token_id in self.stop_ids if token_id < width),
            num_embeddings=num_embeddings,
            bos_id=self.bos_id,
            wants_bos=self.wants_bos,
        )

    def mismatch_warnings(self, num_embeddings: int) -> Iterator[str]:
        if (num_ids := max(self.pieces) + 1) > num_embeddings:
            yield (
                f"The tokenizer has {num_ids} ids but the model has only {num_embeddings} embeddings, so they may "
                "come from different models. A prompt that holds one of the extra tokens will be refused."
            )
        for token_id in self.stop_ids:
            if token_id >= num_embeddings:
                yield f"The stop token id {token_id} is past the model's {num_embeddings} ids and is ignored."

    def _bytes_of(self, token_id: int, alphabet: dict[str, int]) -> bytes:
        piece = self.pieces.get(token_id)
        if piece is None or token_id in self.special_tokens:
            return b""
        if "ByteLevel" in self.decoder_types:
            is_encoded = token_id not in self.added_ids and all(character in alphabet for character in piece)
            return bytes(alphabet[character] for character in piece) if is_encoded else piece.encode()
        if "ByteFallback" in self.decoder_types and (match := BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(match[1])
        if (decoder := self._backend.decoder) is None:
            return piece.encode()
        # Decoders strip a space from the first token, so ask what this one adds after another.
        return str(decoder.decode(["a", piece])).removeprefix("a").encode()

    def _find_template(self, folder: Path) -> str | None:
        template = self._tokenizer.chat_template
        if not template and (path := folder / "chat_template.json").is_file():  # Where a processor keeps it.
            template = json.loads(path.read_bytes()).get("chat_template")
        text = template.get("default") if isinstance(template, dict) else template
        return text.removeprefix("\ufeff") or None if isinstance(text, str) else None

    def _with_bos(self, template: str) -> str:
        """A processor adds BOS to a chat whose template leaves it out, as LLaVA's does."""
        writes_bos = "bos_token" in template or (self.bos_id is not None and self.pieces[self.bos_id] in template)
        return template if writes_bos else "{{ bos_token }}" + template

    def _find_stop_ids(self, folder: Path, config: PreTrainedConfig, templates: str) -> list[int]:
        declared = [self._tokenizer.eos_token_id]
        declared += [getattr(part, "eos_token_id", None) for part in (config, config.get_text_config())]
        if (path := folder / "generation_config.json").is_file():
            declared.append(json.loads(path.read_bytes()).get("eos_token_id"))
        declared += [self._backend.token_to_id(name) for name in _END_OF_TURN_NAMES if name in templates]
        flat = (token_id for entry in declared for token_id in (entry if isinstance(entry, list) else [entry]))
        return list(dict.fromkeys(token_id for token_id in flat if token_id is not None and token_id >= 0))

    def _find_special_tokens(self) -> dict[int, str]:
        model = self.definition["model"]
        token_ids = [token["id"] for token in self.definition["added_tokens"] if token["special"]]
        token_ids += [model.get("unk_id"), self._backend.token_to_id(model.get("unk_token") or "")]
        return {token_id: self.pieces[token_id] for token_id in token_ids if token_id in self.pieces}

    def _find_bos(self, config: PreTrainedConfig) -> tuple[int | None, bool]:
        plain, with_special = self.tokenize("a"), self._backend.encode("a").ids
        if with_special[: len(plain)] != plain:
            return with_special[0], True
        bos_id = self._tokenizer.bos_token_id
        return getattr(config, "bos_token_id", None) if bos_id is None else bos_id, False


def has_processor(folder: Path) -> bool:
    return any((folder / name).is_file() for name in ("preprocessor_config.json", "processor_config.json"))


def pipeline_steps(stage: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    """The steps of a normalizer, pre-tokenizer or decoder in tokenizer.json, with sequences flattened."""
    if stage and stage["type"] == "Sequence":
        for step in stage.get("normalizers") or stage.get("pretokenizers") or stage.get("decoders") or []:
            yield from pipeline_steps(step)
    elif stage:
        yield stage


def _open_tokenizer(folder: Path, trust_remote_code: bool) -> Any:
    if (folder / "tokenizer.json").is_file():
        # A model's own tokenizer class may rebuild the pipeline, and merged models often name the wrong class.
        return PreTrainedTokenizerFast.from_pretrained(folder)
    if any(folder.glob("*.model")) or (folder / "vocab.json").is_file():
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        if hasattr(tokenizer, "backend_tokenizer"):
            return tokenizer
    message = f"{folder} has no usable tokenizer. Copy tokenizer.json there from the model's repository."
    raise GramaryeError(ErrorCode.MODEL_INVALID, message)


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes printable bytes as themselves, and the rest as the characters from U+0100 on."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + index): byte for index, byte in enumerate(others)}
