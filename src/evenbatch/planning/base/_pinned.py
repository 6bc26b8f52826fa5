"""Constants that decide batches. A released value never changes.

With another value, a stored state would go on with other batches. An algorithm that needs another
value gets a new constant. Constants that only affect speed are in `_tuning`.
"""

# Shuffles

TRACKED = 48
"""Up to this many values, following one through a real shuffle is quicker than a Feistel net."""

TILING_KEY, RANKS_KEY = "bulk", "lanes"
"""Labels from which random keys are derived, as is every other text that `derive` is given."""

# Packing under a cap

NEGLIGIBLE_BATCHES = 3000
"""Saving one batch in this many is not worth a tighter packing that mixes less."""
POURED_BATCHES = 200
"""Up to one batch in this many may be poured into the others, to reach a number of batches."""
REPAIR_TRIES, REPAIR_TRIES_OF_FEW, REPAIR_TRIES_EXTRA = 16, 200, 20_000
"""Moves that are tried to mend bounds: for each item, for each of a few more, and in all more."""
STIRS = 3
"""Swaps that are tried for each item, to give it other company."""
SPARE_STEPS, SPARE_GROWTH = 4, 8
"""Steps' worth of samples that stay outside the tiles, and the factor on that for another try."""
CAP_BISECTIONS = 9
"""Halvings in the search for the lowest padded cap that makes no more batches."""
COST_BANDS = 1024
"""Costs that agree in this many parts of a power of two count as alike."""
LADDER = ((False, 2), (False, 12), (True, 4), (True, 0))
"""Ways to fill batches: whether each opens with the largest item left, and the exchanges tried for
each member. Later ones pack tighter but mix less, or take longer. The last is first-fit decreasing.
"""
LAYOUT_ATTEMPTS = 3
"""Tries to reach a given number of batches."""
SEARCHED_ITEMS, SEARCHED_NODES = 20, 20_000
"""The largest input of the exhaustive search, and the dead ends after which it gives up."""
EVERY_SUBSET = 12
"""Up to this many items, every choice of those to drop is tried."""
TILE_ITEMS, TILE_BATCHES = 1 << 16, 256
"""The least that a tile holds."""
MAX_EXTRA_PADDING = 0.015
"""The share by which a padded batch may widen, to get other members than in the last epoch."""

# Merging nearly equal sizes

MERGED_SAMPLES, MERGED_CLASSES = 1 << 20, 1 << 13
"""Below either, exact packing is about as quick."""
MERGED_PER_BATCH = 3
"""With fewer samples in a batch, only an exact partner fills it."""
MERGED_SIZE_BITS, MERGED_COST_BITS = 11, 7
"""The leading binary digits that must agree."""
FREQUENT_CLASS = 4096
"""A class with one in this many of the samples stays exact."""
FEW_IN_A_BATCH = 64
"""Up to this many samples in a batch, one more or fewer matters."""

# Fixed counts

WINDOW_GROUP_SAMPLES = 1 << 14
"""Windows of two steps are arranged in groups of about this many samples."""
WIDE_SAMPLES, WIDE_BATCHES, WIDE_STEPS = 1 << 19, 4096, 128
"""The least that the default window with `padded` holds, to pad almost as little as a full sort."""

# Chunks

SORTED_POOL_SAMPLES = 1 << 16
"""Pools of about this many samples in all are sorted by length together, with one key."""
CHUNK_ORDERS = 6
"""Orders of the chunks that an epoch tries, before it falls back on the first epoch's."""
PROBED_CHUNK_SAMPLES = 20_000
"""Smaller inputs vary more between orders of the chunks, so several orders are tried."""
SPARE_CHUNK_BATCHES, STEP_COUNTS = 300, 64
"""The search starts one batch in this many above the bound, and tries this many step counts."""
PADDED_LEAD = 1.02
"""How far ahead of the pace a padded reader keeps, since the next cannot make up for bad luck."""
TOP_UP_ROUNDS = 4
"""How often samples that do not fit a carried batch are passed over for smaller ones."""

# Draws

PACKED_EPOCHS, WEIGHED_EPOCHS, SPARE_DRAW_BATCHES = 16, 64, 2000
"""The most trial epochs that are packed and added up, and the batches to one that is added."""
SHARE_BITS = 40
"""Binary digits of the fraction in a source's share of an epoch."""
PACKED_DRAWS, WEIGHED_DRAWS = 20_000, 2_000_000
"""The draws of trial epochs that are packed, and that are only added up, to find the step count."""

# Algorithm 2

FEW_POOLS, LARGE_POOL = 64, 2048
"""With more pools than the first, of fewer samples than the second, one sweep packs them."""
FEW_DRAWN_POOLS = 4
"""`FEW_POOLS` for draws, whose trial epochs each pack them all."""
FLOOR_LAYOUTS = 36
"""Layouts that are tried pool by pool under a floor, before the sweep takes over."""
POOL_NODES = 200
"""`SEARCHED_NODES` for one pool of chunks, of which a plan packs thousands."""
SWEEP_LOOKAHEAD, SWEEP_SWAPPED = 64, 16
"""The free samples, and the members of a batch, that the sweep considers for a swap."""
SWEEP_EXTRA_POOLS = 4
"""Pools that the sweep may open early, to bring one batch up to a floor."""
TRIAL_EPOCHS, TRIAL_DRAWS, HARDEST_EPOCHS = 2048, 1 << 18, 2
"""The most epochs and draws that are rated for a step count, and the hardest that are packed."""
EXTRA_PADDING = 0.03
"""The default `extra_padding` under a cap on one length."""
FEW_SPARE_STEPS = 4
"""Where `extra_padding` is worth fewer steps than this, the steps that it adds are checked."""
AIMED_REPEATS = 0.06
"""No padding is spent to bring the share of pairs that meet again below this."""
CURVE_BITS = 14
"""Binary digits of each length that the order of several lengths goes by."""
SEVERAL_WIDENING = 0.005
"""`MAX_EXTRA_PADDING` where several lengths are padded."""
DROP_SWAPS = 8
"""Rounds in which samples that a padded floor leaves out try to take another's place."""
FEW_PER_BATCH, LOOSENED_ITEMS = 4, 256
"""Batches of fewer samples than the first are stirred for long, if they hold the second in all."""
LONG_STIRS, MOST_STIRS = 48, 1 << 23
"""The swaps that are then tried for each item, and in all."""
STEP_MOVES, STEP_SCANNED = 64, 256
"""Moves that mend or level a step that is cut under a cap, and the partners that each looks at."""
SCANNED_RANKS = 16
"""With more ranks, a step that is cut under a cap is first split between them by a heap."""
LARGE_PLAN = 1 << 19
"""From this many samples on, the quicker ways below are taken, and sizes are merged."""
PART_TILE_ITEMS = 1 << 14
"""`TILE_ITEMS` for a group of a large plan, or for one epoch's draws from it."""
QUICK_LADDER = ((False, 12), (True, 4), (True, 0))
QUICK_NEGLIGIBLE = 1000
"""`LADDER` and `NEGLIGIBLE_BATCHES` for a large plan under several caps."""
MANY_STEP_BATCHES = 256
"""With more batches in a step, fewer samples stay outside the tiles, and are levelled at once."""
RUN_PER_BATCH, RUN_LOOKAHEAD, RUN_SWAPPED = 8, 48, 8
"""For packing chunks in one run: the fewest samples in a batch, and what a swap chooses from."""
MANY_DRAWS = 1 << 17
"""From this many draws on, the room for a heavier epoch is calculated, and not tried out."""
FRESH_LEVELS = 8
"""Fractions of a draw are shared out at random inside blocks of 2 ** this many epochs."""
DRAW_BAND = 8
"""The fewest samples of like size that a lap through a source shuffles together."""
ROUNDED_SHARE = 0.01
"""A part's draws are rounded to a fixed number only if that changes its share by less."""
FEW_POOL_BATCHES = 64
"""Up to this many batches in a pool, `short_batches` chooses the step of each by a search."""
SHORT_BATCH_BALANCE, BALANCE_STEPS, SECOND_BATCH_GROWTH = 0.92, 256, 1.1
"""Below this balance in this many steps, pools get a second short batch, up to this growth."""
SHORT_BATCH_GROWTH = 1.5
"""`short_batches` is not used where it would make this many times the batches."""

# Padding for each entry

ENTRY_LOOKAHEAD, LONG_ENTRY_LOOKAHEAD = 8, 64
"""Samples that a batch passes over to close its gap: at first, and if that makes too many."""

LEVELLING_MOVES, LEVELLING_REACH, LEVELLED_MEMBERS = 256, 12, 64
"""For levelling a step's ranks: the most moves, the neighbours on each side that a sample may swap
with, and the samples in a batch above which a cut into runs is even enough."""

MOST_EXTRA_TURNS = 7
"""Batches for each rank that a step may take beyond those that it needs."""

# Fixed shapes

WIDTH_CANDIDATES = 2560
"""The most lengths among which widths are chosen."""
SLOT_GROWTH = 1.03
"""A budget has this many times the samples of its mean batch, and one more."""
FEWEST_SLOTS = 0.75
"""The share of those that it may be cut to, to leave room beside the largest graph."""

# The witness of a stored state

WITNESS_RUNS, WITNESS_RUN_SAMPLES = 8, 1 << 13
"""A witness covers this many runs of steps, spread over the epoch, of about this many samples."""
WITNESS_STEP_BATCHES = 64
"""With more batches than this in a step, it covers only those of rank 0."""

# Streams
FULL = 1 << 20
"""The fullness of a batch that has reached a cap."""
BUFFER_LADDER = ((False, 2), (True, 4))
FEW_LADDER, FEW_MEMBERS = ((True, 2), (True, 0)), 3
"""`LADDER` for one buffer; and for one whose batches hold fewer samples than this."""
UNSEEN_GAP = FULL >> 12
"""The room in each batch of a buffer that is not worth a further rung."""
BATCHES_PER_OPENER = 2
"""A sample that has waited opens a batch of its own if there are this many batches for each."""
FULL_ENOUGH = FULL * 31 // 32
"""A batch of this fullness does not wait for the next buffer, unless it is the emptiest."""
WAITING_PARTS = 2
"""At most one in this many samples of a buffer is chosen to wait."""
COSTLY = 0.55
"""A sample is shared out by its cost if, for its room, that is over this share of the mean."""
CHEAP_PARTS = 10
"""Costs are levelled only if the other samples take at least one in this many parts of the room."""
DENSE_PARTS = 16
"""A rank that packs alone fills one in this many batches with its costliest samples."""
LEVELLED_LADDER = ((False, 12),)
"""Only cheap samples are left to close a levelled batch's gap, so that takes more proposals."""
LEVELLED_FULLNESS = FULL * 998 // 1000
"""Levelled batches that are less full than this are packed again, without regard to cost."""
GOLDEN_STEP, GOLDEN_PARTS = 40503, 1 << 16
"""The golden ratio's fraction. Its multiples spread over a range evenly, however many are taken."""
LOT_SAMPLES = 64
"""Under a fixed count, loader workers take turns to hand on this many samples."""
