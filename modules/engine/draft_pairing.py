"""Checks at load that a draft model can propose tokens for the main model."""

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.loader import Footprint, Loader
from modules.contracts.vocabulary import Vocabulary

# Small differences are tolerated: the sizes of one model family differ in padding and a few added tokens, and file
# formats differ in which tokens are unused.
_MAX_CONFLICTING_SHARE = 0.005
_MAX_MISSING_SHARE = 0.05
_MAX_SHOWN_BYTES = 40
_USUAL_RELATIVE_COST = 0.15


def check_pairing(main: Loader, draft: Loader) -> list[str]:
    """Raises if the two cannot work together, and otherwise returns warnings."""
    if not main.capacity.can_undo_draft:
        cause = "This model cannot take back a token, as a recurrent one cannot, so a draft model is of no use to it."
        raise _refusal(cause, "Load it without --model-draft.")
    if not draft.capacity.can_undo_draft:
        cause = "The draft model cannot take back a token, as a recurrent one cannot."
        raise _refusal(cause, "Choose another for --model-draft.")
    if difference := vocabulary_difference(main.vocabulary, draft.vocabulary):
        cause = f"The draft model has another vocabulary than this model: {difference}."
        raise _refusal(cause, "Choose a smaller model of the same family for --model-draft.")
    if (length := draft.capacity.context_length) < main.capacity.context_length:
        return [f"The draft model's context holds {length:,} tokens, so longer texts go on without it."]
    return []


def relative_cost(draft: Footprint | None, main: Footprint | None, device: str) -> float:
    """Roughly what a pass of the draft model costs against one of the main model."""
    if not (draft and main and main.weight_bytes and main.num_layers):
        return _USUAL_RELATIVE_COST
    by_size = draft.weight_bytes / main.weight_bytes
    # On a GPU, a small model's time is dominated by kernel launches, which scale with its number of layers.
    return by_size if "cpu" in device else max(by_size, draft.num_layers / main.num_layers / 2)


def vocabulary_difference(main: Vocabulary, draft: Vocabulary) -> str | None:
    """None if nearly every text token of the main model has the same id in the draft model."""
    text_ids = [token_id for token_id, piece in enumerate(main.token_bytes) if piece]
    differing = [token_id for token_id in text_ids if draft.written(token_id) != main.token_bytes[token_id]]
    conflicting = [token_id for token_id in differing if draft.spell([token_id])]
    if len(conflicting) > _MAX_CONFLICTING_SHARE * len(text_ids):
        first = conflicting[0]
        example = f"token {first} is {_shown(main, first)} here and {_shown(draft, first)} there"
    elif len(differing) > _MAX_MISSING_SHARE * len(text_ids):
        example = f"it lacks token {differing[0]}, {_shown(main, differing[0])}"
    else:
        return None
    return f"{len(differing):,} of {len(text_ids):,} tokens differ, and it has {draft.width:,}. For example, {example}"


def _shown(vocabulary: Vocabulary, token_id: int) -> str:
    return repr(vocabulary.written(token_id)[:_MAX_SHOWN_BYTES].decode(errors="backslashreplace"))


def _refusal(cause: str, advice: str) -> GramaryeError:
    return GramaryeError(ErrorCode.UNSUPPORTED, f"{cause} {advice}", "model_draft")
