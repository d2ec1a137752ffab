import importlib.util
import sys
from pathlib import Path

# The emulator is not installed, and the repository's root on the path would expose opkiln's folders as packages.
_spec = importlib.util.spec_from_file_location("emulator", Path(__file__).parents[2] / "emulator" / "__init__.py")
sys.modules["emulator"] = importlib.util.module_from_spec(_spec)
