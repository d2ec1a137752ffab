"""The constants of the CPU's cost model, which counts one core's cycles. They only rank choices.

The rates were measured on Zen 5. An estimate counts two multiplications of whole registers as one cycle.
"""

# Current cores start two multiplications and two loads in a cycle, and a step waits five or six for the last.
ISSUE_WIDTH, LATENCY = 2, 5.5
# To stream one vector of weights from the L2 cache.
L2_CYCLES = 2.2
# Bytes that a process can count on keeping in the last level of cache.
SHARED_CACHE = 16 << 20
# Bytes that a core gets in a cycle: from that cache, from main memory, and from a core that has just written them.
CACHE_RATE, MEMORY_RATE, HANDOVER_RATE = 16, 4, 3

# To start a kernel and wait for its threads.
DISPATCH_CYCLES = 20_000
# To wake IREE's workers.
WAKING_CYCLES = 500_000
# The least work that is worth handing to another thread of the pool.
SHARE_CYCLES = 8_000
# The work that is worth one more round of IREE's workgroups.
ROUND_CYCLES = 4_000_000

# To pack a byte of weights that arrive at run time, and the share of that which is left if it is packed in scratch.
PACKING_CYCLES, PACKING_IN_SCRATCH = 1 / 4, 1 / 4
# Of two things that overlap, the share of the shorter that still shows.
OVERLAP = 1 / 4
# The direct sum's estimate is the surest, so it wins a close race.
DIRECT_DISCOUNT = 0.9
# Less work than this is not worth the longer compile and the less exact sum of Winograd's algorithm.
LEAST_WINOGRAD_CYCLES = 50_000
# Below this many input channels, a tap on its own is too short a loop.
FEW_CHANNELS = 16
# On fewer elements, IREE's own code is as good as a kernel, and it merges more kinds of op.
LEAST_ELEMENTS = 1024
# With open sizes, one more version of a kernel has to gain this much, since it adds code and weights.
LEAST_VERSION_GAIN = 1.06
# Bytes of weights from which a version for very few pixels is worth its code.
LEAST_WEIGHTS_FOR_SHORT_TILE = 512 << 10
