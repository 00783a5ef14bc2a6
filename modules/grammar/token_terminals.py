"""The matcher for grammars that name tokens as well as text."""

import copy
from dataclasses import replace
from typing import Self

import numpy as np

from modules.contracts.constraints import CompiledConstraint, TokenTerminal, Verdict
from modules.grammar.diagnostics import refuse
from modules.grammar.limits import (
    MAX_TOKEN_PARSES,
)
from modules.grammar.matcher import BoolMask, CpuBudget, Matcher, too_complex
from modules.grammar.token_table import TokenTable


class TokenTerminalMatcher:
    """A position in a constraint that has token terminals.

    If a token fits both text and a token terminal, llguidance follows only one of the two parses. So llguidance sees
    each terminal as a placeholder token, and every parse gets its own Matcher.
    """

    def __init__(self, table: TokenTable, constraint: CompiledConstraint) -> None:
        self._table = table
        placeholders = enumerate(constraint.token_terminals, table.first_placeholder)
        self._terminals = {placeholder: _terminal_tokens(terminal, table) for placeholder, terminal in placeholders}
        rules = "".join(f"\nt{index}: <[{placeholder}]>" for index, placeholder in enumerate(self._terminals))
        self._parses = [Matcher(table, replace(constraint, program=constraint.program + rules, can_force=False))]

    def copy(self) -> Self:
        clone = copy.copy(self)
        clone._parses = [parse.copy() for parse in self._parses]
        return clone

    def charge_to(self, budget: CpuBudget) -> None:
        for parse in self._parses:
            parse.charge_to(budget)

    @property
    def is_accepting(self) -> bool:
        return any(parse.is_accepting for parse in self._parses)

    def consume(self, token_id: int) -> None:
        piece = self._table.vocabulary.token_bytes[token_id]
        survivors = []
        for parse in self._parses:
            options = [token_id] if piece and parse.allows(token_id) else []
            options += [
                option for option, tokens in self._terminals.items() if tokens[token_id] and parse.allows(option)
            ]
            forks = [parse.copy() for _ in options[1:]] + [parse]
            for option, fork in zip(options, forks, strict=False):
                fork.consume(option, stands_for=token_id)
                survivors.append(fork)
        if len(survivors) > MAX_TOKEN_PARSES:
            raise too_complex("too many tokens fit both a token terminal and text")
        self._parses = survivors

    def consume_text(self, text: str) -> int:
        """Consumes the model's tokens for the text, and returns how many characters matched.

        Unless that is all of them, the matcher cannot be used further.
        """
        vocabulary, matched = self._table.vocabulary, bytearray()
        for token_id in self._table.encode(text.encode(), with_special=True):
            if token_id < vocabulary.width:
                self.consume(token_id)
            if token_id >= vocabulary.width or not self._parses:
                break
            matched += vocabulary.written(token_id)
        return len(matched.decode(errors="ignore"))

    def try_bytes(self, data: bytes) -> tuple[int, bool]:
        return max(parse.try_bytes(data) for parse in self._parses)

    def compute_forced_tokens(self) -> list[int]:
        return []

    def compute_mask(self) -> BoolMask:
        masks = [parse.compute_mask() for parse in self._parses]
        masks += [
            tokens for option, tokens in self._terminals.items() if any(parse.allows(option) for parse in self._parses)
        ]
        mask: BoolMask = np.logical_or.reduce(masks)
        return mask

    def compute_next_bytes(self) -> list[bytes]:
        return sorted({piece for parse in self._parses for piece in parse.compute_next_bytes()})

    def accepts_first(self, num_bytes: int) -> bool:
        return any(parse.accepts_first(num_bytes) for parse in self._parses)

    def match(self, text: str) -> Verdict:
        trial = self.copy()
        if (num_matched := trial.consume_text(text)) < len(text):
            return Verdict("invalid", num_matched)
        return Verdict("complete" if trial.is_accepting else "prefix", len(text))


def _terminal_tokens(terminal: TokenTerminal, table: TokenTable) -> BoolMask:
    vocabulary = table.vocabulary
    tokens: BoolMask = np.zeros(vocabulary.width, dtype=np.bool_)
    if terminal.name:
        if (token_id := table.token_named(terminal.name)) is None:
            refuse(
                f'{terminal.name} is not one token of this model. To match it as text, write "{terminal.name}".',
                terminal.position,
            )
        tokens[token_id] = True
    for low, high in terminal.ranges:
        if high >= vocabulary.width:
            refuse(f"This model's token ids end at {vocabulary.width - 1}, below {high}.", terminal.position)
        tokens[low : high + 1] = True
    usable: BoolMask = np.array([bool(piece) for piece in vocabulary.token_bytes])
    usable[list(vocabulary.stop_ids)] = False
    if not terminal.is_negated:  # A special token is written only where it is asked for by name or id.
        limit = min(vocabulary.width, vocabulary.num_embeddings)
        usable[[i for i in (*vocabulary.special_tokens, *vocabulary.stop_ids) if i < limit]] = True
    tokens = usable & (~tokens if terminal.is_negated else tokens)
    if not tokens.any():
        refuse("This matches no token that the model can write.", terminal.position)
    return tokens
