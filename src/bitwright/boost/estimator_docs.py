"""The part of the estimators' docstrings that they share."""

import inspect
from typing import TypeVar

Estimator = TypeVar("Estimator", bound=type)

_SHARED = """\
    n_estimators: The number of boosting rounds.
    learning_rate: The factor on each tree's values.
    num_leaves: The most leaves in a tree.
    max_depth: The greatest depth of a tree. 0 or less allows any.
    min_child_samples: The fewest rows in a leaf, counted exactly.
    min_child_weight: The least sum of hessians in a leaf, tested on the rounded values.
    min_split_gain: The least gain of a split, tested on the rounded values.
    reg_alpha: The L1 penalty on the leaves' values.
    reg_lambda: The L2 penalty on the leaves' values.
    subsample: The share of the rows that a tree is grown on.
    subsample_freq: The rounds after which those rows are drawn again. 0 turns `subsample` off.
    colsample_bytree: The share of the features that each tree may use.
    max_bin: The most bins for a feature, up to 65,535. Above 255 is slower.
    min_data_in_bin: The fewest sampled rows in a bin.
    subsample_for_bin: About how many rows are sampled to choose the bins.
    cat_l2: A further L2 penalty, in the search for sets of categories.
    cat_smooth: Damps a category's mean gradient. A category with fewer rows in a leaf goes right.
    max_cat_threshold: The most categories on the left of a split.
    max_cat_to_onehot: With no more categories than this, a split sets one against the rest.
    min_data_per_group: The fewest rows in each group of categories that the search tries.
    num_grad_quant_bins: The steps to which gradients are rounded: even, from 2 to 64.
    adaptive_quant_bins: Whether to use more steps where they are needed, and to set outliers apart.
    stochastic_rounding: Whether to round gradients at random, without bias, or else to the nearest step.
    monotone_constraints: 1 (rising), -1 (falling) or 0 for each feature, or a dict by name. With several
        classes they hold for each class's raw score, and not for its probability.
    interaction_constraints: Groups of features, each a list of names or positions. The features on any path
        through a tree all belong to one group. A feature in no group is not used.
    max_delta_step: Caps a leaf's value before the learning rate, and 0 is no cap. None gives the
        objective's own limit on a step.
    metric: The validation metric: a name, a function, or a list of them. None is the objective's own. A
        function takes (y_true, y_pred), and then `weight` and `group` if it likes, and returns
        (name, value, is_higher_better).
    early_stopping_rounds: Stop when a metric has not improved on the last validation set for this many
        rounds, and keep the rounds up to the best. None or 0 never stops early.
    first_metric_only: Whether early stopping watches only the first metric.
    importance_type: What `feature_importances_` adds up: the number of splits, or their gains.
    random_state: The seed of all random draws, or a NumPy generator to draw it from. None is seed 0.
    n_jobs: The number of threads. None uses all processors, or `OMP_NUM_THREADS`; -2 uses all but one.
    distributed: Whether to train over MPI ranks, each of which gives `fit` its own rows.
    verbose: Print the metrics every so many rounds. 0 prints nothing.

Attributes:
    booster_: The trained `Model`.
    best_iteration_: The number of rounds in the model. `n_iter_` and `n_estimators_` hold the same.
    best_score_: For each validation set and metric, its value for the model: after `best_iteration_` rounds.
    evals_result_: For each validation set ("valid_0", ...) and metric, its value after every round.
    feature_importances_: (feature) as `importance_type` says.
    objective_: The objective that was used: its name, or the user's function.
    n_features_in_: The number of features.
    feature_names_in_: (feature) their names, if `X` was a frame whose columns are named by text.
"""


def with_shared_docs(estimator: Estimator) -> Estimator:
    """Add the shared parameters and attributes to a class whose docstring ends with its own `Args:`."""
    if estimator.__doc__:
        estimator.__doc__ = f"{inspect.cleandoc(estimator.__doc__)}\n{_SHARED}"
    return estimator
