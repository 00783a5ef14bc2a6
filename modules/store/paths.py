"""The layout of the data folder."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from modules.contracts.users import OWNER

BUNDLED_GRAMMARS = Path(__file__).resolve().parents[2] / "grammars"
REMOVED_FOLDER = ".removed"
VERSIONS_FOLDER = ".versions"
SCRATCH_SUFFIX = ".tmp"


def default_user_data_dir() -> Path:
    return platformdirs.user_data_path("gramarye", appauthor=False)


@dataclass(frozen=True)
class UserData:
    """The paths in a data folder, or in one user's part of it."""

    root: Path
    owner: str = OWNER  # The user id of the account that is listed first.

    def of(self, user: str) -> "UserData":
        """Returns the folder for a user's own files. API keys use the owner's, since the owner gives them out."""
        user = self.owner if user.startswith("key:") else user
        if (name := user.removeprefix("user:")) == user:
            return self
        # Keeps Ann and ann apart where file names ignore case.
        digest = hashlib.sha256(name.encode()).hexdigest()[:16]
        return UserData(self.root / "users" / f"{re.sub('[^A-Za-z0-9]', '', name)[:30]}-{digest}")

    def folders_of(self, user: str) -> list[Path]:
        """Returns the folders that hold a user's files. The owner's share the root with the server's own files."""
        if (own := self.of(user)).root != self.root:
            return [own.root]
        prompts = (self.prompts, self.system_prompts)
        return [self.grammars, self.presets, self.characters, self.personas, *prompts, self.extraction]

    @property
    def models(self) -> Path:
        return self.root / "models"

    @property
    def loras(self) -> Path:
        return self.root / "loras"

    @property
    def model_settings(self) -> Path:
        return self.root / "model-settings.json"

    @property
    def grammars(self) -> Path:
        return self.root / "grammars"

    @property
    def presets(self) -> Path:
        return self.root / "presets"

    @property
    def characters(self) -> Path:
        return self.root / "characters"

    @property
    def personas(self) -> Path:
        return self.root / "personas"

    @property
    def prompts(self) -> Path:
        return self.root / "prompts"

    @property
    def system_prompts(self) -> Path:
        return self.root / "system-prompts"

    @property
    def instruction_templates(self) -> Path:
        return self.root / "instruction-templates"

    @property
    def extraction(self) -> Path:
        return self.root / "extraction"

    @property
    def database(self) -> Path:
        return self.root / "gramarye.db"

    @property
    def extensions(self) -> Path:
        return self.root / "extensions"

    @property
    def extension_choices(self) -> Path:
        return self.root / "extensions.json"

    @property
    def account_names(self) -> Path:
        return self.root / "account-names.json"

    @property
    def logins(self) -> Path:
        return self.root / "logins.json"

    @property
    def import_log(self) -> Path:
        return self.root / "imported.json"

    @property
    def last_model(self) -> Path:
        return self.root / "last-model.txt"
