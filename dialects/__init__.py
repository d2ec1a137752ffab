"""What ops mean: StableHLO builders, TensorFlow's ops in terms of them, and the GraphDef reader."""

from opkiln.errors import require_compiler

require_compiler()
