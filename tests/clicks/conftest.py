import json

import pytest

from fastemb.cli import main
from tests.clicks.logs import DATA, HEADER, ROWS, as_text


class Command:
    """Runs the command line in this process."""

    def __init__(self, capsys):
        self._capsys = capsys

    def run(self, *arguments):
        status = main([str(argument) for argument in arguments])
        self.out, self.err = self._capsys.readouterr()
        return status

    def output(self, *arguments):
        assert self.run(*arguments) == 0, self.err
        return self.out

    def train(self, *arguments):
        """Return the result without its timings."""
        result = json.loads(self.output("train", *arguments, "--json"))
        return {name: value for name, value in result.items() if "second" not in name}

    def error(self, *arguments):
        """Return the one line that a failure must print."""
        assert self.run(*arguments) in (1, 2)
        assert self.out == ""
        (line,) = [line for line in self.err.splitlines() if not line.startswith("fastemb: note:")]
        assert line.startswith("fastemb: error: ")
        return line


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Command(capsys)


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Write text, bytes or rows to a file in the current folder, and return its name."""
    monkeypatch.chdir(tmp_path)

    def write(content, name="log.csv"):
        content = as_text(content) if isinstance(content, list) else content
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return name

    return write


@pytest.fixture
def clean(write):
    return write([HEADER, *ROWS], "clean.csv")


@pytest.fixture
def real():
    """Return the arguments that read a real click log."""
    if not DATA.is_dir():
        pytest.skip("the real click logs are not beside this checkout")
    return {
        "criteo": [DATA / "criteo_10k.tsv.gz", "--label", "0", "--numeric", "1-13"],
        "avazu": [DATA / "avazu_10k.csv.gz", "--label", "click", "--ignore", "id"],
    }.get


@pytest.fixture
def pa():
    pytest.importorskip("pyarrow.parquet")
    return pytest.importorskip("pyarrow")
