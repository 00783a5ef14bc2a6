"""Matches a grammar that has token terminals."""

import copy
from dataclasses import replace
from typing import Self

import numpy as np

from modules.contracts.constraints import CompiledConstraint, TokenTerminal, Verdict
from modules.grammar.cost_meter import CostMeter
from modules.grammar.diagnostics import refuse
from modules.grammar.limits import MAX_TOKEN_READINGS
from modules.grammar.matcher import Mask, Matcher, too_complex
from modules.grammar.token_table import TokenTable


class TokenMatcher:
    """llguidance would follow only one reading of a token that fits both text and a token terminal. So each terminal
    is a stand-in token of its own to llguidance, and every reading gets its own matcher."""

    def __init__(self, table: TokenTable, constraint: CompiledConstraint) -> None:
        self._table = table
        stand_ins = enumerate(constraint.token_terminals, table.first_stand_in)
        self._terminals = {stand_in: _resolve(terminal, table) for stand_in, terminal in stand_ins}
        rules = "".join(f"\nt{index}: <[{stand_in}]>" for index, stand_in in enumerate(self._terminals))
        self._readings = [Matcher(table, replace(constraint, program=constraint.program + rules, can_force=False))]

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin._readings = [reading.copy() for reading in self._readings]
        return twin

    def charge_to(self, meter: CostMeter) -> None:
        for reading in self._readings:
            reading.charge_to(meter)

    @property
    def is_accepting(self) -> bool:
        return any(reading.is_accepting for reading in self._readings)

    def consume(self, token_id: int) -> None:
        piece = self._table.vocabulary.token_bytes[token_id]
        survivors = []
        for reading in self._readings:
            ways = [token_id] if piece and reading.allows(token_id) else []
            ways += [way for way, tokens in self._terminals.items() if tokens[token_id] and reading.allows(way)]
            forks = [reading.copy() for _ in ways[1:]] + [reading]
            for way, fork in zip(ways, forks, strict=False):
                fork.consume(way, stands_for=token_id)
                survivors.append(fork)
        if len(survivors) > MAX_TOKEN_READINGS:
            raise too_complex("too many tokens fit both a token terminal and text")
        self._readings = survivors

    def consume_text(self, text: str) -> int:
        """Takes the text as the model's tokenizer cuts it, and returns how many characters fit. Unless that is all of
        them, the matcher is of no more use."""
        vocabulary, matched = self._table.vocabulary, bytearray()
        for token_id in self._table.encode(text.encode(), with_special=True):
            if token_id < vocabulary.width:
                self.consume(token_id)
            if token_id >= vocabulary.width or not self._readings:
                break
            matched += vocabulary.written(token_id)
        return len(matched.decode(errors="ignore"))

    def compute_forced_tokens(self) -> list[int]:
        return []

    def compute_mask(self) -> Mask:
        masks = [reading.compute_mask() for reading in self._readings]
        masks += [tokens for way, tokens in self._terminals.items() if any(r.allows(way) for r in self._readings)]
        mask: Mask = np.logical_or.reduce(masks)
        return mask

    def compute_next_bytes(self) -> list[bytes]:
        return sorted({piece for reading in self._readings for piece in reading.compute_next_bytes()})

    def accepts_first(self, num_bytes: int) -> bool:
        return any(reading.accepts_first(num_bytes) for reading in self._readings)

    def judge(self, text: str) -> Verdict:
        trial = self.copy()
        if (num_matched := trial.consume_text(text)) < len(text):
            return Verdict("invalid", num_matched)
        return Verdict("complete" if trial.is_accepting else "prefix", len(text))


def _resolve(terminal: TokenTerminal, table: TokenTable) -> Mask:
    vocabulary = table.vocabulary
    tokens: Mask = np.zeros(vocabulary.width, dtype=np.bool_)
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
    usable: Mask = np.array([bool(piece) for piece in vocabulary.token_bytes])
    usable[list(vocabulary.stop_ids)] = False
    if not terminal.is_negated:  # A special token is written only where it is asked for by name or id.
        limit = min(vocabulary.width, vocabulary.num_embeddings)
        usable[[i for i in (*vocabulary.special_tokens, *vocabulary.stop_ids) if i < limit]] = True
    tokens = usable & (~tokens if terminal.is_negated else tokens)
    if not tokens.any():
        refuse("This matches no token that the model can write.", terminal.position)
    return tokens
