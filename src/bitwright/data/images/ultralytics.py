"""How Ultralytics prepares images for its own exports, which it describes in their metadata."""

import ast
from collections.abc import Mapping

from bitwright.records import DataOptions
from bitwright.support.errors import InputError


def with_ultralytics_options(data_options: DataOptions, metadata: Mapping[str, str]) -> DataOptions:
    """Take from an export's metadata what the user left out: the size, the scaling and the classes' names.

    Raises:
        InputError: If the metadata is Ultralytics', but not as it writes it.
    """
    if metadata.get("author") != "Ultralytics" or data_options.image_processor is not None:
        return data_options
    try:
        height, width = ast.literal_eval(metadata["imgsz"])
        name_by_number = ast.literal_eval(metadata["names"])
        names = [str(name_by_number[number]) for number in range(len(name_by_number))]
    except (LookupError, MemoryError, RecursionError, SyntaxError, TypeError, ValueError) as error:
        raise InputError(
            f"The model's metadata is not as Ultralytics writes it ({error!r}). Export the model again."
        ) from error

    data_options = data_options.filled(class_names=names)
    if data_options.pixel_scale is None and data_options.std is None:
        data_options = data_options.filled(mean=0)
    if data_options.resize or data_options.crop:
        return data_options
    if metadata.get("task") == "classify":
        return data_options.filled(resize=min(height, width), crop=(height, width))
    keeps_aspect = metadata.get("head") != "RTDETRDecoder"
    return data_options.filled(resize=(height, width), letterbox=keeps_aspect)
