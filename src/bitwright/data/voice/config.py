"""A Piper voice's config, and the same facts as sherpa-onnx wants them."""

from pathlib import Path

from bitwright.records.data_options import Config
from bitwright.support.errors import InputError
from bitwright.support.hub import read_config

SUFFIX = ".json"
"""What the config's name adds to the model's."""
_SYMBOLS = "phoneme_id_map"


def config_beside(graph: Path) -> Config | None:
    """Read the config of an ONNX file, if Piper's lies beside it.

    Raises:
        InputError: If it is Piper's, but lacks something that Piper reads.
    """
    path = Path(f"{graph}{SUFFIX}")
    try:
        config = read_config(path)
    except InputError:  # a file of that name may be anybody's
        return None
    if _SYMBOLS not in config:
        return None
    check_config(config, str(path))
    return config


def check_config(config: Config, name: str) -> None:
    """Check that a config, which messages call `name`, has all that is read of it here.

    Raises:
        InputError: If it does not.
    """
    try:
        sherpa_metadata(config)
        sherpa_tokens(config)
    except (AttributeError, LookupError, TypeError) as error:
        raise InputError(f"{name} is not as Piper writes it ({error!r}). Fetch it again.") from error


def sherpa_metadata(config: Config) -> dict[str, str]:
    """Return what sherpa-onnx reads from the model's metadata. It has only eSpeak's phonemes."""
    if config.get("phoneme_type", "espeak") != "espeak":
        return {}
    voice = config["espeak"]["voice"]
    return {
        "model_type": "vits",
        "comment": "piper",
        "language": str(config.get("language", {}).get("name_english", voice)),
        "voice": str(voice),
        "has_espeak": "1",
        "n_speakers": str(config["num_speakers"]),
        "sample_rate": str(config["audio"]["sample_rate"]),
    }


def sherpa_tokens(config: Config) -> str:
    """Return the content of sherpa-onnx's tokens.txt, which has a line for each symbol of one character."""
    lines = []
    for symbol, ids in config[_SYMBOLS].items():
        if len(symbol) == 1 and symbol != "\n":
            lines.append(f"{symbol} {ids[0]}\n")
    return "".join(lines)
