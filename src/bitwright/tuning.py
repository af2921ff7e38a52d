"""The constants that were tuned, beside the benchmarks that they were tuned on.

Each was set by hand, and changes how small, how fast or how accurate a result is, or how long it takes to
make. None follows from a format or from a paper, and the check on held-out data does not depend on any being
right. Rerun a section's benchmarks after changing one of its values. What each `--effort` allows is in
`records/settings.py`, and the kernels' measured times are in `backends/cost_model.py`.
"""


# ------------------------------------------------------------------------------------------------------------
# How much work each stage does. benchmarks/models.py and depth.py show the time that a job takes with these,
# and what it achieves.

# The most of the calibration set that statistics come from. The rest is for probes and trial plans.
OBSERVED_SHARE = 2 / 3
# The share of calibration's allowance that is spent even on more than ample data.
CHEAP_CALIBRATION_SHARE = 1 / 3
# The rows for each column of a Hessian, past which more add little.
AMPLE_ROWS = 3
# The same in samples, for the activations' ranges.
AMPLE_SAMPLES = 32
# The share of the weights whose Hessians must have ample rows.
AMPLE_WEIGHTS = 0.9
# Reading a weight takes about as long as so many multiply-adds.
WORK_PER_WEIGHT = 4
# The same for moving an activation, which rules in slim convolutional models.
WORK_PER_ACTIVATION = 60
# The share of an allowance that is spent even on more tokens than are needed.
CHEAP_TOKENS_SHARE = 1 / 8
# An allowance is overdrawn to reach so many: fewer miss the ranges, and pass an aggressive plan by luck.
FEWEST_SAMPLES = 32
# The billions of multiply-adds that those samples may take.
MOST_OVERDRAWN = 650
# About one transformer block.
LAYERS_PER_SLICE = 7
# A slice ends sooner if it has so many, which take 48 MB.
WEIGHTS_PER_SLICE = 12_000_000
# Enough of a layer's columns to estimate its rounding error from.
SAMPLED_COLUMNS = 96
# Enough of its weights.
SAMPLED_WEIGHTS = 12_500
# A table gives so many times as many, since its rows differ far more.
MORE_OF_A_TABLE = 8

# ------------------------------------------------------------------------------------------------------------
# Ranges, smoothing and rounding. benchmarks/ablations.py shows what the methods earn, and models.py their
# sum.

# A row whose norm is over this many times the median is scaled down. It lies between ordinary tokens and
# those with massive activations.
MASSIVE_NORM = 8
# The share of the way that a range moves towards the extremes of all the data.
RANGE_TOWARDS_EXTREMES = 0.8
# The most that each end moves, in widths of the range.
MOST_RANGE_WIDENING = 3
# Few positions understate a range, so it grows by this over the root of their number.
FEW_POSITIONS_MARGIN = 2
# The values of the paper's alpha that are tried, around its usual 0.5.
SMOOTHING_STRENGTHS = (0.25, 0.4, 0.55, 0.7, 0.85)
# The crest factor, peak over deviation, above which channels count as sparse. A normal channel has 4 or 5,
# and one after ViT's Gelu over 10.
SPARSE_CREST = 8
# A sparse tensor's range is widened until rounding leaves this share of its power as noise: 37 dB under it.
HEADROOM_NOISE = 2e-4
# And by at most this factor.
MOST_HEADROOM = 4
# About the share of the weights' rounding error that GPTQ leaves in the output.
GPTQ_LEAVES = 0.4
# By how much smoothing must cut the estimated error, where it is free.
WORTH_FOLDING = 1.1
# The same where it costs a Mul.
WORTH_A_MUL = 2.0
# Beside a product with so many outputs, a Mul is as good as free.
COLUMNS_THAT_HIDE_A_MUL = 8192
# The damping with plenty of samples: the paper's 1%.
LEAST_DAMPING = 0.01
# How the damping grows with the rows for each sample. With few samples, correlations are partly chance, and
# following them would overfit.
DAMPING_GROWTH = 0.1
# Where that growth stops.
MOST_DAMPING = 0.5
# The share of the correction that is made: the paper's.
REFIT_STRENGTH = 0.5
# The ridge with plenty of samples, on inputs of about unit norm.
REFIT_RIDGE = 0.05

# ------------------------------------------------------------------------------------------------------------
# The probes of each layer's sensitivity. benchmarks/rules.py switches off those that are rules, and depth.py
# shows their time.

# Probing every layer on one batch adds up to about so many whole runs of the model.
RUNS_PER_PROBE = 16
# Enough tokens or pixels to tell the size of an error in the hidden state.
STEADY_ROWS = 96
# What is probed of a costly model's text at quick effort.
QUICK_PROBE_TOKENS = 32
# If that takes under this share of the allowance, every probe runs on to the model's end.
WHOLE_RUNS_SHARE = 0.02
# The slices after which a layer's error is measured.
SLICES_TO_MIX = 2
# And from there, the slices after which a whole slice's error is.
SLICES_TO_FOLLOW = 4
# A language model's slices are followed to its end instead, if that takes under this share of the allowance.
# A chain of gains prices its first blocks two to five times too low.
FOLLOWING_SHARE = 0.5
# A layer with this share of the weights is worth following to the end.
LARGE_LAYER_SHARE = 0.1
# Activations at 8 bits seldom lose so many times what weights at 4 do, unless they clip. Every kernel is then
# probed.
CLIPPING_RATIO = 2
# A layer is probed on its fastest kernel, unless that rounds so many times worse than its finest.
FASTEST_KERNEL_WITHIN = 8
# The least share of a probe's loss that is put down to activations, in case it came out low by chance.
LEAST_FOR_ACTIVATIONS = 1 / 4
# By width, a mark-up on the estimated error. At the lowest widths GPTQ moves weights by much of their size,
# and layers' errors more than add up.
NARROW_OVERLOAD = {2: 1.5, 3: 1.1}

# ------------------------------------------------------------------------------------------------------------
# The search. benchmarks/rules.py switches off those that are rules, and bounds.py shows how often the budget
# holds.

# The share of the budget that the search aims at, so that it ends under it.
AIM = 0.9
# The turns beyond the effort's corrections, while no plan has passed or the budget is not well spent.
RETREATS = 5
# The share of the budget that a plan's bound must take for that.
WELL_SPENT = 0.65
# How much more may be lost without a trial. Past the last one, a drop may rise far faster than estimated.
LONGEST_STEP = 1.3
# A bound under so many times its drop can be relied on.
NARROW_BOUND = 1.3
# In drops: how a bound is expected to grow as the weights narrow.
USUAL_BOUND = 2
# In drops. A bound on next to no drop says nothing of a larger one's.
WIDEST_BOUND = 4
# A trial with a wide bound is too unsure to correct one that came within this factor of the budget.
WIDE_TRUST = 2
# Trials whose losses are within this factor pool their forecasts.
POOLED_LOSSES = 3
# How far a line through two trials is followed, in losses of the last.
FARTHEST_LINE = 2
# The least that the next trial's drop may be, over the last one's.
LEAST_DROP_RATIO = 0.05
# And the most.
MOST_DROP_RATIO = 8
# An 8-bit trial that loses so many budgets is tried again without its outliers.
FAR_OVER_BUDGET = 3
# Those are this share of the layers, if all others together have under this share of the loss.
FEW_LAYERS = 0.1
# A drop under this share of the budget leaves it nearly unspent.
NEARLY_UNSPENT = 0.1
# Past so many percent, a drop no longer follows the loss.
WRECKED_DROP = 30
# The least that the 8-bit trial may scale the estimated cost of quantized activations by.
LEAST_ACTIVATION_FACTOR = 0.5
# And the most.
MOST_ACTIVATION_FACTOR = 100
# The candidates' drops, as shares of that of the plan whose bound should just meet the budget.
CANDIDATE_SHARES = tuple(0.75**step for step in range(-4, 7))
# The most of the budget that a plan which ships without a bound is expected to lose.
SAFEST_SHARE = 0.5
# The shares of its drop at which other such plans follow it, in case it fails.
SAFER_SHARES = (0.5, 0.2, 0.07)
# A plan under this share of the safest plan's size is preferred to it, even at 8 bits.
CLEARLY_SMALLER = 0.9
# The plans with more in float than the safest has, that are worth a check.
MOST_WIDER = 3
# A plan may be 15% slower than the fastest. The rest of that is kept back for what estimates miss.
NEAR_FASTEST = 1.1
# Where the budget is spent, a percent of the time is worth so many of the size.
TIME_IN_BYTES = 2
# A candidate is checked if its bound is expected at no more than so many budgets.
WORTH_A_CHECK = 1.05
# The share of the search's work that may go to learning a classifier's margins, which tightens its bound.
MARGIN_LEARNING_SHARE = 1 / 3
# Those that the search keeps when it gives the check its spare ones. Fewer would not tell where to aim.
LEAST_SEARCH_SAMPLES = 32

# ------------------------------------------------------------------------------------------------------------
# Stress samples. benchmarks/labelled.py shows what the budget then holds on, and models.py the time that they
# add.

# Scoring one kind takes at most so many times the work of the user's own samples.
STRESS_WORK_TIMES = 1.5
# Or of so many batches, where the user's are fewer.
STRESS_FEW_BATCHES = 16
# A calibration of fewer billions of multiply-adds gets its stress samples as if it took so many.
STRESS_CHEAP_WORK = 160
# How much of one kind a calibration sees, for each of the user's samples.
STRESS_CALIBRATION_SHARE = 0.125
# The share of a stage's allowance of work that one kind may take.
STRESS_ALLOWANCE = 0.05
# The same of the check's, where the metric counts decisions and so needs many samples.
STRESS_ALLOWANCE_TO_COUNT = 0.4
# Long inputs' own share of a calibration.
LONG_CALIBRATION_SHARE = 0.25
# And of an allowance.
LONG_ALLOWANCE = 0.17
# The share of tokens that are swapped. Random tokens unsettle a model far more than real words do: with this
# share of them in English sentences, a multilingual model loses about twice what it does on German or Chinese
# ones.
SWAPPED_SHARE = 1 / 6
# If a tenth of the samples have this share of the longest length, they cover it.
NEAR_LENGTH_LIMIT = 0.75

# ------------------------------------------------------------------------------------------------------------
# Speed and memory. benchmarks/cost_model.py and ablations.py time the kernels, and models.py measures the
# peaks.

# How many times as fast it must be estimated, to be past the cost model's errors.
WORTH_INTEGER_ATTENTION = 1.15
# Masked scores get a floor if under this share are unmasked. On Intel's cores it breaks even near 0.8.
WORTH_A_FLOOR = 0.7
# Past this share of the layers' time, a large table is worth its memory in float.
SLOW_LOOKUP_SHARE = 0.1
# A table with under this share of the weights is not worth much effort or risk.
SMALL_TABLE_SHARE = 0.02
# The default plan for a larger model is no heavier and no slower than it. A smaller one costs little anyway.
HELD_TO_FLOAT_BYTES = 20_000_000
# The time of such a plan, over the float model's. That is estimated with our exact rewrites, which save about
# so much in the models of benchmarks/media.py.
AS_FAST_AS_FLOAT = 1.04
# The memory of its weights, over the float model's. The rest is kept back for its nodes, which are more.
AS_LIGHT_AS_FLOAT = 0.7
# A larger float model is never copied into memory. Its products are then a little slower.
MOST_COPIED_BYTES = 3_000_000_000
# A session's own upkeep, fitted to the measured peaks.
SESSION_BYTES = 12_000_000
# How many of its largest tensors it holds at once, fitted likewise.
LIVE_TENSORS = 4
# Of unpacking at load. A pass over the graph takes about as long as unpacking so many.
LEAST_WEIGHTS_PER_STAGE = 1_500_000

# ------------------------------------------------------------------------------------------------------------
# Devices. benchmarks/runtimes.py shows how they agree with the CPU, and the time that emulating them takes.

# The share of the check's work that is repeated on the device.
DEVICE_SHARE = 0.004
# The samples that it gets whatever they cost.
FEWEST_DEVICE_SAMPLES = 4
# And those after which the ratio of its error to the CPU's is steady.
MOST_DEVICE_SAMPLES = 16
# A drop is not carried over to a device whose outputs are so many times further off than the CPU's.
MOST_DEVICE_ERROR_RATIO = 4
# Unless they are within so many percent of the float model's.
HARMLESS_DEVICE_ERROR = 5
# The share of the products that may fall back to the CPU.
MOST_LEFT_TO_CPU = 0.5
# The share of the calibration's work that goes to finding the range of every tensor.
RANGES_SHARE = 0.25
# A 16-bit range holds at least so many times the extremes that were seen.
WIDE_HEADROOM = 1.5
# A tensor is held in float16 if it would still fit were it so many times larger, or smaller.
HALF_HEADROOM = 8
