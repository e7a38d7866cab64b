import json

import numpy as np
import pytest

from nnunet_ext.cli.main import main
from nnunet_ext.data.tasks import Structure
from nnunet_ext.errors import InputError
from nnunet_ext.inference.cleanup import Rules, load_rules

TUMOUR, KIDNEY = Structure("tumour", (2,), 2), Structure("kidney", (3,), 3)
NESTED = [Structure("liver", (1, 2), 1), TUMOUR, KIDNEY]
FLAT = [Structure("liver", (1,), 1), TUMOUR, KIDNEY]


def row(text):
    return np.array([[[int(digit) for digit in text.replace(".", "0")]]], np.uint8)


@pytest.mark.parametrize(
    ("rules", "structures", "before", "after"),
    [
        (Rules({"liver": 1}), NESTED, "1221.111.2.3", "1221.......3"),
        (Rules({"kidney": 2}), NESTED, "33.3.333.1.1", "33...333.1.1"),
        (Rules({"kidney": 5}), NESTED, "3.3", "3.3"),
        (Rules({"tumour": 1}), NESTED, "122121", "122111"),
        (Rules(inside={"tumour": "liver"}), NESTED, "122.22.1.23", "122....1..3"),
        (Rules(inside={"tumour": "liver"}), FLAT, "122.22.1", "122....1"),
        (Rules({"liver": 1}, {"tumour": "liver"}), FLAT, "1221.111.2", "1221......"),
        (Rules({"liver": 1}, {"tumour": "liver"}), [TUMOUR], "2.2", "2.2"),
        (Rules({"liver": 1}, {"tumour": "liver"}), NESTED, "..3", "..3"),
    ],
)
def test_rules_on_paper(rules, structures, before, after):
    labels = row(before)
    assert rules.apply(labels, structures).tolist() == row(after).tolist()
    assert labels.tolist() == row(before).tolist()


def test_corners_connect():
    labels = np.zeros((3, 3, 7), np.uint8)
    labels[range(3), range(3), range(3)] = labels[0, 0, 5:] = 3
    assert np.argwhere(Rules({"kidney": 1}).apply(labels, FLAT)).tolist() == [[0, 0, 0], [1, 1, 1], [2, 2, 2]]


@pytest.fixture
def model(tmp_path):
    (tmp_path / "plans.json").write_text("{}")
    (tmp_path / "dataset.json").write_text(json.dumps({"labels": {"background": 0, "liver": 1, "tumour": 2}}))
    return tmp_path


def cleanup(model, *options):
    return main(["cleanup", "-m", str(model), *options])


def test_rules_are_stored_listed_and_removed(model, capsys):
    assert not load_rules(model)
    assert cleanup(model, "--keep", "Liver=1") == cleanup(model, "--inside", "tumour=liver") == 0
    assert load_rules(model) == Rules({"liver": 1}, {"tumour": "liver"})
    capsys.readouterr()
    cleanup(model)
    assert "tumour     clip to liver" in capsys.readouterr().out
    cleanup(model, "--keep", "liver=all", "--inside", "tumour=none")
    assert not (model / "cleanup.json").exists()


@pytest.mark.parametrize("option", ["--keep=spleen=1", "--keep=liver=0", "--keep=liver", "--inside=liver=liver"])
def test_a_bad_rule_changes_nothing(model, option):
    cleanup(model, "--keep", "liver=2")
    assert cleanup(model, "--clear", option) == 1
    assert load_rules(model) == Rules({"liver": 2})


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"format_version": 2}, "Upgrade"),
        ([], "malformed"),
        ({"format_version": 1, "keep": {"a": 0}, "inside": {}}, "malformed"),
    ],
)
def test_a_bad_file_is_refused_until_cleared(model, content, cause):
    (model / "cleanup.json").write_text(json.dumps(content))
    with pytest.raises(InputError, match=cause):
        load_rules(model)
    assert cleanup(model, "--clear") == 0
    assert not load_rules(model)
