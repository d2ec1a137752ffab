"""StableHLO in, IREE bytecode out."""

from opkiln.errors import require_compiler

require_compiler()
