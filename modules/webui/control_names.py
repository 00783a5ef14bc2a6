"""Maps flags and API fields to the page's controls that do the same, so that a message can name the control."""

from collections.abc import Mapping
from types import MappingProxyType

from modules.serving.advice import Control, for_guest, for_page
from modules.serving.request_context import is_for_guest
from modules.webui.models.setting_labels import SETTING_LABELS

# The labels of the Extract tab's controls, by flag.
LABELS: Mapping[str, str] = MappingProxyType(
    {
        "encoding": "Encoding",
        "delimiter": "Delimiter",
        "sheet": "Sheet",
        "header-row": "Header row",
        "header-rows": "Header height",
        "no-header": "No header",
        "quotes": "Quoted cells",
        "prompt": "Prompt",
        "system": "System prompt",
        "examples": "Examples",
        "quote": "Only quote the text",
        "max-tokens": "Tokens for each row",
        "no-show-schema": "Show the schema",
    }
)
_MODELS_TAB = "in the Models tab"
# trust_remote_code is left out, since only the server's flag can allow it.
_MODEL_SETTINGS = {name: words for name, words in SETTING_LABELS.items() if name != "trust_remote_code"}
_MODEL_SETTINGS |= dict.fromkeys(("load_in_4bit", "load_in_8bit"), SETTING_LABELS["quantize"])
_MODEL_CONTROLS = {
    name: Control(f"“{words.label}”", _MODELS_TAB, is_owners=True, verb="use")
    for name, words in _MODEL_SETTINGS.items()
}

CONTROLS: Mapping[str, Control] = MappingProxyType(
    {
        **{name: control for name, control in _MODEL_CONTROLS.items() if "_" in name},
        **{f"--{name.replace('_', '-')}": control for name, control in _MODEL_CONTROLS.items() if name != "api_key"},
        "truncation_length": Control("“context_limit”", "in the Parameters tab"),
        "/v1/completions": Control("the Notebook tab"),
        "/v1/models": Control("the list of models"),
    }
)
# The Extract and Train tabs have settings of their own.
JOB_CONTROLS: Mapping[str, Control] = MappingProxyType(
    {
        **CONTROLS,
        **{f"--{flag}": Control(f"“{label}”") for flag, label in LABELS.items()},
        "--system": Control(f"“{LABELS['system']}”", "under More"),
        "max_tokens": Control(f"“{LABELS['max-tokens']}”", "under More"),
        "--extra-properties": Control("extra properties"),
        "--load-in-4bit": Control("“4-bit base”", "under Settings", is_owners=True),
        "--max-length": Control("“Maximum length”", "under Settings", is_owners=True),
        "--learning-rate": Control("“Learning rate”", "under Settings", is_owners=True),
        "--schema": Control("“Teach”", "in the Extract tab", is_owners=True, verb="use"),
    }
)


def with_control_names(message: str, controls: Mapping[str, Control] = CONTROLS) -> str:
    """Rewords a message for the current user of the page. Every notice and toast goes through here."""
    return for_page(for_guest(message, controls) if is_for_guest() else message, controls)


def with_setting_names(message: str) -> str:
    """Rewords a message for the Models tab. If it begins with a setting's name, the setting's label replaces that."""
    name, _, rest = message.partition(" ")
    here = {flag: control._replace(place="") for flag, control in CONTROLS.items() if control.place == _MODELS_TAB}
    return with_control_names(
        f"“{SETTING_LABELS[name].label}” {rest}" if name in SETTING_LABELS else message, {**CONTROLS, **here}
    )


def with_job_control_names(message: str) -> str:
    return with_control_names(message, JOB_CONTROLS)
