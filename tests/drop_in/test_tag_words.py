"""examples/tag_words.py"""

import re
import runpy
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "tag_words.py"


@pytest.fixture
def accuracy(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["tag_words.py", *map(str, arguments)])
        runpy.run_path(str(EXAMPLE), run_name="__main__")
        return float(re.search(r"accuracy ([\d.]+)%", capsys.readouterr().out)[1])

    return run


def test_it_learns_a_tiny_treebank_and_names_a_bad_line(accuracy, tmp_path, capsys):
    rows = [("1-2", "cannot", "_"), ("1", "can", "AUX"), ("2", "not", "PART"), ("3", "go" * 40, "VERB")]
    text = "# a comment\n" + "".join(f"{n}\t{word}\t_\t{tag}" + "\t_" * 6 + "\n" for n, word, tag in rows) + "\n"
    path = tmp_path / "tiny.conllu"
    path.write_text(text * 3)
    assert accuracy(path, path, "--epochs=10") == 100
    assert accuracy(path, path, "--epochs=10", "--layer-norm") == 100
    path.write_text(text + "can not go\n")
    with pytest.raises(SystemExit):
        accuracy(path, path)
    assert "tiny.conllu:7 is not CoNLL-U" in capsys.readouterr().err


@pytest.mark.slow
def test_on_english_it_is_as_accurate_as_pytorch(accuracy, shared_data):
    files = [shared_data / "ewt" / f"en_ewt-ud-{part}.conllu.xz" for part in ("train", "test")]
    ours = accuracy(*files)
    assert ours > 92 and abs(ours - accuracy(*files, "--plain")) <= 0.3
