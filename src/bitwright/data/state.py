"""Which outputs of a streaming model feed its next step."""

import re
from collections.abc import Collection

from bitwright.data.roles import fits, fixed, is_derived, quoted
from bitwright.records import Signature, StatePairs, TensorSpec
from bitwright.support.errors import InputError

_AFFIX = r"(?:input|output|in|out|new|next|prev|old|init|initial|final|updated)"


def _stem(name: str) -> str:
    """`h0`, `hn`, `h_in` and `new_h` all give `h`."""
    name = re.sub(rf"^{_AFFIX}[_.]|[_.]{_AFFIX}(?=$|[_.])", "", name.lower())
    return re.sub(r"(?<=.)[_.]?[0n]$", "", name)


def _can_feed(output: TensorSpec, spec: TensorSpec) -> bool:
    shape = output.shape and [fixed(output, axis) for axis in range(len(output.shape))]
    return output.dtype == spec.dtype and fits(shape, spec)


def _checked(signature: Signature, pairs: StatePairs) -> StatePairs:
    inputs, outputs = ({spec.name: spec for spec in side} for side in (signature.inputs, signature.outputs))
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
    return pairs


def _partner(signature: Signature, spec: TensorSpec, by_name_only: bool) -> str | None:
    if is_derived(spec.name) or spec.dtype.kind != "f" or "mask" in spec.name.lower():
        return None
    found = [output for output in signature.outputs if _can_feed(output, spec)]
    named = [output for output in found if _stem(output.name) == _stem(spec.name)]
    # A shape alone is weak evidence, unless both sides spell it the same way.
    found = named if named or by_name_only else [output for output in found if output.shape == spec.shape]
    return found[0].name if len(found) == 1 else None


def resolve_state(signature: Signature, asked: StatePairs, given: Collection[str]) -> StatePairs:
    """The user's pairs, or else one for each input that the data lacks and just one output can feed."""
    if asked:
        return _checked(signature, asked)
    lacking = [spec for spec in signature.inputs if spec.name not in given and not is_derived(spec.name)]
    pairs = tuple((output, spec.name) for spec in lacking if (output := _partner(signature, spec, False)))
    distinct = len({output for output, _ in pairs})
    if distinct < len(lacking) or distinct >= min(len(signature.inputs), len(signature.outputs)):
        return ()
    return pairs


def recorded_state(signature: Signature) -> StatePairs:
    """Pairs whose names and shapes say that they are state."""
    pairs = ((_partner(signature, spec, True), spec.name) for spec in signature.inputs[1:])
    return tuple((output, name) for output, name in pairs if output)
