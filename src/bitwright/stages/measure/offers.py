"""Decides which recipes are worth measuring for each layer."""

from collections.abc import Mapping, Sequence

from bitwright import tuning
from bitwright.calibration.activations import MAX_HESSIAN_WIDTH
from bitwright.data.stress.batches import takes_one_sample
from bitwright.metrics import Metric
from bitwright.model.scenario import Scenario
from bitwright.recipes.catalog import Recipe, unchanged
from bitwright.recipes.smoothed import Smoothed
from bitwright.recipes.storage.base import Form
from bitwright.recipes.storage.graded import LEAST_ROWS
from bitwright.recipes.targets import Target
from bitwright.records import Layer, Settings
from bitwright.support.events import fall_back

Offers = Mapping[str, Sequence[Recipe]]
"""By layer name."""


def offer_recipes(
    smoothed: Smoothed,
    target: Target,
    metric: Metric,
    settings: Settings,
    scenario: Scenario,
    lengthens: bool,
) -> Offers:
    """Narrow what the target admits to what may be chosen for this use.

    Args:
        smoothed: The model.
        target: Where it will run.
        metric: Tells how its outputs are used.
        settings: What the user asked for.
        scenario: Tells whether it writes tokens, and whether those are replies.
        lengthens: Whether stress samples are longer than the user's own.
    """
    prepared = smoothed.prepared
    weights = sum(layer.size for layer in prepared.layers)
    limits_memory = settings.max_memory != target.most_memory
    is_large = prepared.model.nbytes > tuning.HELD_TO_FLOAT_BYTES
    wants_decoding_kernels = scenario.decodes or metric.per_token or limits_memory
    shares_batches = not takes_one_sample(prepared.model.signature)
    must_be_invariant = shares_batches and (settings.stress or metric.needs_batch_invariance)
    puts_size_first = settings.max_size is not None or settings.prefer == "size"

    def suits_the_use(recipe: Recipe) -> bool:
        if recipe.storage.unpacks and settings.prefer == "speed" and not puts_size_first:
            return False
        if must_be_invariant and not recipe.kernel.batch_invariant:
            return False
        if settings.stress and recipe.storage.starves_unread_rows:
            return False
        if scenario.prompt_loop and recipe.kernel.fixes_range:  # a few tokens of a chat far exceed the rest
            return False
        if not recipe.kernel.is_offered_on(settings.tune_for):
            return False
        if recipe.kernel.for_memory and not (limits_memory or is_large):
            return False
        return wants_decoding_kernels or not recipe.kernel.for_decoding

    def offer(layer: Layer) -> list[Recipe]:
        if layer.name in prepared.pinned:
            return [unchanged(prepared)]
        _note_what_is_unknown(layer, smoothed)
        # The probes read only the first rows of a table of positions, and narrowing it would save little.
        is_small_table = (
            layer.kind == "table"
            and layer.rows < LEAST_ROWS
            and layer.size < tuning.SMALL_TABLE_SHARE * weights
        )
        may_narrow = not layer.conditional and not (is_small_table and lengthens)

        recipes = list(target.recipes_for(layer, smoothed).values())
        bytes_at_8 = {recipe.kernel: recipe.nbytes(layer) for recipe in recipes if recipe.bits == 8}
        offered = []
        for recipe in filter(suits_the_use, recipes):
            saves_bytes = recipe.nbytes(layer) < bytes_at_8.get(recipe.kernel, layer.size)
            if recipe.bits >= 8 or (may_narrow and saves_bytes):
                offered.append(recipe)
        if scenario.prompt_loop and not puts_size_first:
            return _fast_at_writing(offered)
        return offered

    return {layer.name: offer(layer) for layer in prepared.layers}


def _fast_at_writing(recipes: list[Recipe]) -> list[Recipe]:
    """Leave out the int8 kernels and the codebooks, if the runtime's blocks of 8 bits are on offer.

    A reply is written a row at a time, for which the blocks' kernel is the fastest, and they load sooner.
    """
    if not any(recipe.kernel.reads is Form.BLOCKS and recipe.bits == 8 for recipe in recipes):
        return recipes
    return [
        recipe
        for recipe in recipes
        if recipe.kernel.reads is Form.BLOCKS or not (recipe.integer or recipe.storage.unpacks)
    ]


def _note_what_is_unknown(layer: Layer, smoothed: Smoothed) -> None:
    if not layer.sites:
        return
    if not smoothed.observed(layer):
        fall_back(__name__, f"The data gave layer {layer.name!r} no finite input, so it computes in float.")
    elif layer.rows > MAX_HESSIAN_WIDTH:
        fall_back(__name__, f"Layer {layer.name!r} is too wide for a Hessian, so GPTQ is left out there.")
