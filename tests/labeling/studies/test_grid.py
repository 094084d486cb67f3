from math import inf

import numpy as np
import pytest

from vidinterp import InputError
from vidinterp.labeling.studies.grid import Setting, read_grid


def test_read_grid_expands_blocks_and_drops_duplicates(tmp_path):
    text = """
        [[grid]]
        sigma = [0, inf]
        budgets = [["1%", "5%"], ["0.50 %"]]
        [[grid]]
        strategy = ["APU-local", "apu"]
        sigma = 0.0
        budgets = ["1.0%", "5%"]
    """
    (tmp_path / "grid.toml").write_text(text, encoding="utf-8-sig")
    assert read_grid(tmp_path / "grid.toml") == [
        Setting("apu", 0, 0.5, 0.4, "1% 5%"),
        Setting("apu", 0, 0.5, 0.4, "0.5%"),
        Setting("apu", inf, 0.5, 0.4, "1% 5%"),
        Setting("apu", inf, 0.5, 0.4, "0.5%"),
        Setting("apu_local", 0, 0.5, 0.4, "1% 5%"),
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[[grid]]\n[[grid]]\nlambda = 1", "block 2: .*'lambda'. Did you mean 'lam'"),
        ("[[grid]]\nloss = 'mgw'", "'loss'. Did you mean 'sigma'"),
        ("[[grid]]\nstrategy = 'best'", "strategy .* got 'best'"),
        ("[[grid]]\nsigma = []", "sigma has no value"),
        ("[[grid]]\nsigma = nan", "sigma .* got nan"),
        ("[[grid]]\nlam = [0.5, true]", "lam .* got True"),
        ("[[grid]]\ntau = 1", "tau .* got 1"),
        ("[[grid]]\ncarry = 'false'", "carry .* got 'false'"),
        ("[[grid]]\nmethod = 'sam'", "method .* got 'sam'. Did you mean 'sam2'"),
        ("[[grid]]\nmethod = 'flow'\ncarry = true", "Keep only method"),
        ("[[grid]]\nweight = 1", "weight .* got 1"),
        ("[[grid]]\nbudgets = [3, 6]", r"budgets .* got \[3, 6\]"),
        ("[[grid]]\nbudgets = ['3%', '3%']", "budgets .*increasing"),
        ("[[grid]]\nbudgets = ['0%', '3%']", "budgets .*increasing"),
        ("[[grid]]\nbudgets = ['120%']", "got '120%'"),
        ("[[grid]]\nbudgets = []", "has no value"),
        ("seeds = 5\n[[grid]]", "'seeds' is outside any block"),
        ("grid = 3", "no block of settings"),
        ("[[grid]]\nsigma = ∞", "not valid TOML"),
        (f"[[grid]]\nsigma = {[*range(600)]}\nlam = [0, 1]", "over 1,000 settings"),
    ],
    ids=lambda value: value[-24:],
)
def test_read_grid_error_names_file_parameter_and_value(tmp_path, text, cause):
    (tmp_path / "grid.toml").write_text(text, encoding="utf-8")
    with pytest.raises(InputError, match=rf"grid\.toml.*{cause}"):
        read_grid(tmp_path / "grid.toml")


def test_read_grid_returns_builtin_types_since_settings_are_hashed_by_repr():
    block = {"sigma": np.int64(2), "lam": np.float32(0.5), "tau": 0, "carry": [np.True_, 0]}
    assert [ascii(tuple(setting)) for setting in read_grid(block)] == [
        "('apu', 2.0, 0.5, 0.0, '3% 6% 9%', '', 'flow', 'gaussian')",
        "('apu', 2.0, 0.5, 0.0, '3% 6% 9%', '', 'linear', 'gaussian')",
    ]
