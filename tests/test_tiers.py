import tiers
from helpers import ROOT


def test_the_table_of_slow_tests_names_only_tests_that_exist():
    """A slow test that is renamed or moved would otherwise join the quick ones unnoticed."""
    sources = {path.name: path.read_text() for path in ROOT.glob("tests/**/test_*.py")}
    listed = [(file, test) for file, tests in tiers.QUICK_CASES.items() for test in tests]
    assert not [(file, test) for file, test in listed if f"def {test}(" not in sources.get(file, "")]
