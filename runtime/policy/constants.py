"""The policy's constants. None is a time, so none stands for one machine. tests/replay.py tries them on several.

A MEMORY is the share of old evidence that an update keeps; a RATE is that of the new.
"""

# Pricing a round
FIRST_SPEEDUP = 1.5  # over plain decoding, until it has been measured
SPEEDUP_MEMORY = 0.98
LEAST_ROW_PRICE = 0.02  # tokens: however flat the measured latencies are, a row is not free
PLAIN_HOST_GROWTH = 1.05  # of the estimate of a plain round's time on the host, unless a round takes less
TOKENS_PER_ROUND_RATE = 0.3
PREFILL_CHUNKS = (32, 64)  # rows that a prompt may be held to, so that its neighbours get a round more often
PREFILL_SLOWDOWN = 1.15  # that such a chunk may cost for each row, against the largest

# Proposals
MAX_GUESSES = 32  # of one drafter at one node
LEAST_CHANCE = 0.005  # of a guess, and of all guesses being wrong, so that a child always ranks below its parent
TRUST_RANGE = (0.01, 100.0)
MAX_DRAFTER_NAMES = 64  # that statistics are kept for

# Growing a tree
LEAST_REACH = 0.1  # of a node whose children are worth guessing
LEAST_PROMISE = 0.04  # of a node's reach that its children do not yet account for
NODES_PER_STEP = 6  # for each sequence
GUESSES_PER_ROW = 8  # at which a tree stops growing
ROWS_AHEAD = 4  # that a step in the latency curve is spread over

# Whether a drafting step pays
NEGLIGIBLE_COST = 0.01  # tokens: a step that costs less is taken without weighing it
OPTIMISM = 0.15  # for each unit of accuracy: a step also finds second guesses, and opens the way for further steps
MISS_EXPONENT = 0.75  # a drafter is less often right where others are unsure, but not in proportion

# The length of a block drafter's block
HOPED_DEPTH_RATIO, HOPE_BLOCKS = 0.8, 3  # of a depth's gain to that of the last, and the rounds that this counts for
BLOCK_MEMORY = 0.99

# Whether catching up pays
CATCH_UP_BONUS = 1.6  # trees earn more than the chains that are weighed, and a next turn reuses what was read
CHAIN_DEPTHS = (1, 2, 3)  # that are weighed
FIRST_OUTPUT_LENGTH, MAX_OUTPUT_LENGTH, OUTPUT_LENGTH_RATE = 128, 512, 0.1  # that a request is expected to reach
NEGLIGIBLE_LAG = 0.02  # of the time that the target takes to read the same text
MAX_STALLED_CATCH_UPS = 16  # in a row, that do not lower a drafter's lag

# Whether drafting pays at all
ALLOWANCE, MOST_BALANCE = 1.5, 6.0  # passes that drafting may lose at first, and from its best moment
PROBATION_BALANCE = 1.4  # below it, a tree has one level
PROBATION_ROW_COST = 0.1  # passes, that its rows may then cost; one is always allowed
TOLERANCE = 0.005  # of a pass, that each round adds to the allowance
REFILL = 0.01  # of a pass, that each round puts by to make good the losses of earlier requests
TABLES_EARN = 0.15  # tokens a round, at best: they stand by while a draft earns more
EARNING_RATE, HOPED_EARNING = 0.03, 0.25
IDLE_SHARE = 0.02  # of a pass, that may go on rounds in which no guess is worth a row
MAX_BACKOFF = 4  # rounds

# A drafter's statistics
HOPED_ACCURACY, HOPE_GUESSES = 0.65, 4  # a newcomer's, and how many guesses that hope counts for
LEAST_ACCURACY_RATE = 0.03
IDLE_HOPE_RATE, NEW_REQUEST_HOPE_RATE = 0.003, 0.5  # at which accuracy returns to the hope
REWARD_MEMORY, IDLE_REWARD_MEMORY, NEW_REQUEST_REWARD_MEMORY = 0.993, 0.997, 0.8
LEAST_ROUNDS = 0.1  # of evidence
STEP_SECONDS_RATE, IDLE_STEP_SECONDS_MEMORY, POLICY_SECONDS_RATE = 0.2, 0.99, 0.1
CONFIDENCE = 2.0  # standard errors
WINDFALL = 1.5  # tokens: gains come rarely and whole, so one may just not have come yet

# The acceptance model
SUPPORT = 1.2  # starting log-odds for being proposed by a drafter
CROWDING = 0.3  # starting log-odds against a guess, for each further drafter that spoke
SEEN_NOISE_WEIGHT, UNSEEN_NOISE_WEIGHT = 0.1, 0.6  # at the start
FILTERED_NOISE_WEIGHT, WINNING_NOISE = -0.4, 1.4  # the same under top_k and the like; the usual noise of a chosen token
BIAS_PRECISION, SLOPE_PRECISION, SUPPORT_PRECISION = 1.0, 20.0, 1.5  # of the prior on the weights
EVIDENCE_MEMORY = 0.997
CASES_PER_WAITING, MOST_WAITING = 8, 15  # cases that are learned in one step
MAX_REGRESSIONS = 256  # one for each set of drafters
