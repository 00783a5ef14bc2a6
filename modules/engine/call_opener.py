"""The way from a reply's text into its tool calls."""

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.generation import CallGate
from modules.engine.steering import Steering
from modules.engine.tags import TagWatcher, encode_tag
from modules.grammar.matcher_cache import AnyMatcher
from modules.grammar.token_table import TokenTable


class CallOpener:
    """Free text is watched for the opener. Beside a constraint, the reply's first token decides between the two."""

    def __init__(self, gate: CallGate, table: TokenTable, matcher: AnyMatcher, steering: Steering | None) -> None:
        self.is_required = gate.is_required
        self.matcher = matcher
        self.steering = steering
        self._table = table
        # Where the opener is plain JSON, only a tool's name after it tells a call from an answer.
        leads = [f'{gate.layout.first}{name}"' for name in gate.names] if gate.layout.is_only_at_start else [""]
        self._leads = {opener + lead: lead for opener in gate.layout.openers for lead in leads}
        self.watcher = TagWatcher(list(self._leads), table, gate.layout.is_only_at_start)
        self.tokens = encode_tag(table, gate.layout.openers[0].encode())
        if not self.tokens:
            message = f"This model's tokenizer cannot write {gate.layout.openers[0]}, which begins a tool call."
            raise GramaryeError(ErrorCode.UNSUPPORTED, f"{message} Use another model.", "tools")

    def catch_up(self, room: int) -> bytes:
        """Gives the matcher the start of the call that the watcher has already seen, and returns it."""
        lead = self._leads[self.watcher.met_tag or ""].encode()
        for token_id in self._table.encode(lead):
            if self.steering:
                self.steering.approve(token_id, room)
            self.matcher.consume(token_id)
        return lead
