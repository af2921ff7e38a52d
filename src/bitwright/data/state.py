"""Which outputs of a streaming model feed its next step."""

import re
from collections.abc import Collection

from bitwright.data.roles import fits, fixed, is_derived, is_named_mask, quoted
from bitwright.records import Signature, StatePairs, TensorSpec
from bitwright.support.errors import InputError

_AFFIX = r"(?:input|output|in|out|new|next|prev|old|init|initial|final|updated)"


def _stem(name: str) -> str:
    """`h0`, `hn`, `h_in` and `new_h` all give `h`."""
    without_affixes = re.sub(rf"^{_AFFIX}[_.]|[_.]{_AFFIX}(?=$|[_.])", "", name.lower())
    return re.sub(r"(?<=.)[_.]?[0n]$", "", without_affixes)


def _can_feed(output: TensorSpec, spec: TensorSpec) -> bool:
    if output.dtype != spec.dtype:
        return False
    if output.shape is None:
        return True
    return fits([fixed(output, axis) for axis in range(len(output.shape))], spec)


def _check_pairs(signature: Signature, pairs: StatePairs) -> None:
    inputs = {spec.name: spec for spec in signature.inputs}
    outputs = {spec.name: spec for spec in signature.outputs}
    for output, name in pairs:
        if output not in outputs or name not in inputs:
            raise InputError(
                f"--state {output}={name} must name an output ({quoted(outputs)}), "
                f"then an input ({quoted(inputs)})."
            )
        if not _can_feed(outputs[output], inputs[name]):
            raise InputError(f"The output {output!r} cannot feed {name!r}: their types or shapes differ.")
    if len({name for _, name in pairs}) < len(pairs):
        raise InputError("--state names one input twice. Give each input one output.")
    if len(pairs) == len(inputs) or {output for output, _ in pairs} == set(outputs):
        raise InputError("--state must leave one input for the data and one output to score.")


def _feeding_output(signature: Signature, spec: TensorSpec, by_name_only: bool) -> str | None:
    """The name of the output that feeds this input, if just one could."""
    if is_derived(spec.name) or spec.dtype.kind != "f" or is_named_mask(spec.name):
        return None
    compatible = [output for output in signature.outputs if _can_feed(output, spec)]
    matches = [output for output in compatible if _stem(output.name) == _stem(spec.name)]
    if not matches and not by_name_only:
        # A shape alone is weak evidence, unless both sides spell it the same way.
        matches = [output for output in compatible if output.shape == spec.shape]
    return matches[0].name if len(matches) == 1 else None


def resolve_state(signature: Signature, asked: StatePairs, given: Collection[str]) -> StatePairs:
    """Decide which outputs feed the next step.

    Args:
        signature: The model's.
        asked: The pairs that the user named, if any.
        given: The names of the inputs that the data holds.

    Returns:
        The user's pairs; or else a pair for each input that the data lacks, if each has just one output
        that can feed it; or else none.

    Raises:
        InputError: If the user's pairs do not fit the model.
    """
    if asked:
        _check_pairs(signature, asked)
        return asked
    lacking = [spec for spec in signature.inputs if spec.name not in given and not is_derived(spec.name)]
    pairs = []
    for spec in lacking:
        output = _feeding_output(signature, spec, by_name_only=False)
        if output:
            pairs.append((output, spec.name))
    feeding_count = len({output for output, _ in pairs})
    feeds_all = feeding_count == len(lacking)
    leaves_data_and_result = feeding_count < min(len(signature.inputs), len(signature.outputs))
    if feeds_all and leaves_data_and_result:
        return tuple(pairs)
    return ()


def recorded_state(signature: Signature) -> StatePairs:
    """Find the (output, input) pairs whose names and shapes say that they are state, whatever the data."""
    pairs = []
    for spec in signature.inputs[1:]:
        output = _feeding_output(signature, spec, by_name_only=True)
        if output:
            pairs.append((output, spec.name))
    return tuple(pairs)
