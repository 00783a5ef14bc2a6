import pytest

from modules.extraction.tables.reading import open_table
from modules.extraction.tables.table import ReadOptions


@pytest.fixture
def opened(tmp_path):
    """Opens text or bytes as a file of the given name."""

    def open_content(content, wanted=(), name="in.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return open_table(tmp_path / name, wanted, ReadOptions(**options))

    return open_content
