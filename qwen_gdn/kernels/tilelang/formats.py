"""The tables that the schedule writes and the kernels read."""

HEAD_SIZE = 128
CHUNK = 64

# A row of `table`, which lists every sequence's chunks in order. An empty sequence has one, of no tokens.
FIRST, EXTENT, SEQUENCE, SLOT, BEFORE, AFTER = range(6)  # AFTER counts the sequence's chunks from this one on
TABLE_WIDTH = 8
# EXTENT is the count of tokens, plus these for a sequence's first chunk and for its last.
OPENS, CLOSES = 128, 256

# A row of `splits`. A segment is the chunks from one split up to the next, and a range is some consecutive segments.
SPLIT_CHUNK, SPLIT_SLOT, SPLIT_BEFORE, SPLIT_AFTER = range(4)  # SPLIT_BEFORE is 0 for a split between sequences
SPLIT_WIDTH = 4

# `order` [Hv] lists the heads in the order in which their summaries start. It changes no result.

# The rows of `records` [slots, Hv, RECORD_ROWS, CHUNK]. Tokens past a sequence's end have beta = g = 0.
G = 0  # the running sum of g, in base 2
STRENGTH = 1  # beta times k's row scale
Q_SCALE = 2
K_SCALE = 3
RECORD_ROWS = 4

# The rows of `sums` [slots, Hv, PARTS, SUMS, CHUNK], and the strongest write whose dbeta is summed from its paths.
# They are those of the Triton backend, whose `gate_grads` finishes the sums.
SUM_FROM_HERE, SUM_BEFORE, SUM_DBETA = range(3)
SUMS = PARTS = 3
STRONG_WRITE = 0.5

SUM_THREADS = 256  # in a block of the running sum and of the group sum
