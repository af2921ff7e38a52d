"""Loads a tokenizer from a file, a folder, the hub or a live object."""

import json
import os
import unicodedata
from pathlib import Path
from typing import TypeGuard

from bitwright.data.text import tokenizer_files
from bitwright.data.text.engines import Engine, JsonEngine, PythonEngine, PythonTokenizer, TokenIds
from bitwright.data.text.messages import Messages, Prompt, takes_messages, template_switches
from bitwright.records.data_options import Config
from bitwright.support.errors import InputError
from bitwright.support.events import assume
from bitwright.support.hub import download, is_hub_id, read_config

Text = str | tuple[str, str]
"""One text, or a pair."""
_MASK_TOKENS = ("[MASK]", "<mask>")
_LIVE_SETTINGS = ("pad_token", "padding_side", "truncation_side", "model_max_length")
_PROBE = "a"  # a text that shows what a tokenizer puts around every text
_MOST_CHARACTERS_SHOWN = 60


def local_path(source: str | os.PathLike[str]) -> Path:
    """Find a tokenizer's file or folder, and download it if it is named by a hub id.

    Raises:
        InputError: If there is no such tokenizer.
    """
    path = Path(source)
    if path.exists():
        return path
    if not is_hub_id(str(source)):
        raise InputError(f"There is no tokenizer {path}. Name a tokenizer.json, its folder, or a hub id.")
    wanted = (*tokenizer_files.FILES, *tokenizer_files.COMPANIONS, "chat_template.jinja")
    return download(str(source), lambda names, _: [name for name in names if name in wanted])


def _refuse_other_conventions(folder: Path) -> None:
    """Fail if the model's own loader tokenizes in a way that is not reproduced here."""
    module_file = tokenizer_files.module_config(folder)
    module = read_config(module_file)
    way_out = "Give the token ids that its `preprocess` makes, in a .npz."
    unfollowed = ["processor_kwargs", "tokenizer_args"]
    if template_switches(module) is None:
        unfollowed.append("processing_kwargs")
    for key in unfollowed:
        if module.get(key):
            raise InputError(
                f"sentence-transformers tokenizes with the {key} in {module_file}, which bitwright does "
                f"not follow. {way_out}"
            )
    auto_map = read_config(folder / "tokenizer_config.json").get("auto_map")
    if auto_map and (not isinstance(auto_map, dict) or "AutoTokenizer" in auto_map):
        raise InputError(
            f"The tokenizer of {folder} needs its own code (`auto_map` in tokenizer_config.json), which is "
            "never run. Load it yourself and pass it as `tokenizer`, or give token ids in a .npz."
        )


def _json_engine(description: Config, settings: Config, name: str) -> Engine:
    try:
        return JsonEngine(description, settings)
    except Exception as error:  # the library raises a bare Exception
        raise InputError(f"{name} is not a tokenizer.json ({error}). {tokenizer_files.WAY_OUT}") from error


def _is_python_tokenizer(live: object) -> TypeGuard[PythonTokenizer]:
    return hasattr(live, "convert_tokens_to_ids")


def _live_engine(live: object, settings: Config, name: str) -> Engine:
    backend = getattr(live, "backend_tokenizer", live)
    if hasattr(backend, "to_str"):
        return _json_engine(json.loads(backend.to_str()), settings, name)
    if _is_python_tokenizer(live):
        return PythonEngine(live)
    raise InputError(f"The tokenizer is a {type(live).__name__}. Give a path, or a loaded tokenizer.")


def _encode(engine: Engine, text: Text, parts: list[str], most: int, special: bool) -> TokenIds:
    """Encode the `parts`, and name the `text` that they came from if that fails."""
    try:
        return engine.encode(parts, most, special)
    except Exception as error:  # the libraries raise nearly anything
        shown = str(text)[:_MOST_CHARACTERS_SHOWN]
        raise InputError(f"The tokenizer fails on {shown!r}: {error}.") from error


def _contradicted_setting(engine: Engine, settings: Config) -> str | None:
    """A setting that the tokenizer.json does not follow. Which one wins depends on transformers' class."""
    for role, end in (("bos", slice(1)), ("eos", slice(-1, None))):
        key = f"add_{role}_token"
        token = engine.token_id(settings.get(f"{role}_token"))
        if settings.get(key) is None or token is None:
            continue
        ids, _ = _encode(engine, _PROBE, [_PROBE], most=0, special=True)
        is_added = ids[end] == [token]
        if settings[key] != is_added:
            return key
    if any(engine.token_id(word) is None for word in tokenizer_files.added_tokens(settings)):
        return "added_tokens_decoder"
    return None


def _file_engine(path: Path, settings: Config) -> Engine:
    """Load the files directly, unless only transformers would tokenize as the model's own loader does."""
    reason = tokenizer_files.needs_transformers(path)
    if reason is None:
        engine = _json_engine(tokenizer_files.describe(path), settings, str(path))
        key = _contradicted_setting(engine, settings)
        if key is None:
            return engine
        reason = f"a tokenizer.json that contradicts the {key} of its config"
    live = tokenizer_files.by_transformers(tokenizer_files.folder_of(path), reason)
    return _live_engine(live, settings, str(path))


class Tokenizer:
    """Encodes texts without padding, as the model's own loader would.

    Attributes:
        size: The number of tokens in the vocabulary.
        pad: The id of the padding token, if there is one.
        limit: The most tokens that the model takes, if the tokenizer or the files beside it say.
        usual_length: The length that its tokenizer.json cuts texts to, if it does.
        cuts_left: Whether a long text loses its start, rather than its end.
        pads_left: Whether padding goes before a text.
        has_mask_token: Whether the vocabulary has a mask token, as a masked language model's does.
        model_config: The content of the config.json that lies beside its files, if one does.
    """

    def __init__(self, source: object) -> None:
        """Load a tokenizer.json or vocab.txt, a folder, a hub id, or a tokenizer object.

        Raises:
            InputError: If it is none of those, or tokenizes in a way that cannot be reproduced.
        """
        self.model_config: Config = {}
        self.limit: int | None = None
        self._lowers_case = False
        self._messages: Messages | None = None
        if isinstance(source, str | os.PathLike):
            self._engine = self._load_files(local_path(source))
        else:
            self._engine = self._load_live(source)
        self.size = self._engine.size
        self.pad = self._engine.pad
        self.usual_length = self._engine.usual_length
        self.cuts_left = self._engine.cuts_left
        self.pads_left = self._engine.pads_left
        self.has_mask_token = any(self._engine.token_id(word) is not None for word in _MASK_TOKENS)

    def _load_files(self, path: Path) -> Engine:
        folder = tokenizer_files.folder_of(path)
        _refuse_other_conventions(folder)
        settings = tokenizer_files.settings(folder)
        self.limit = tokenizer_files.length_limit(folder)
        self.model_config = read_config(folder / "config.json")
        module = read_config(tokenizer_files.module_config(folder))
        self._lowers_case = bool(module.get("do_lower_case"))
        if takes_messages(module):
            self._messages = Messages(folder, module)
        return _file_engine(path, settings)

    def _load_live(self, live: object) -> Engine:
        settings = {key: getattr(live, key, None) for key in _LIVE_SETTINGS}
        limit = settings["model_max_length"]
        if limit and limit < tokenizer_files.NO_LIMIT:
            self.limit = limit
        return _live_engine(live, settings, "The tokenizer")

    def encode(self, text: Text, most: int = 0, special: bool = True) -> TokenIds:
        """Encode one text or a pair.

        Args:
            text: What to encode.
            most: The most tokens to keep, or 0 for all.
            special: Whether to add the special tokens, such as [CLS] and [SEP].

        Returns:
            The token ids, and the segment id of each.

        Raises:
            InputError: If the tokenizer fails on the text.
        """
        return _encode(self._engine, text, self._normalized(text), most, special)

    @property
    def has_template(self) -> bool:
        """Whether `encode_sample` goes through a chat template."""
        return self._messages is not None

    def encode_sample(self, text: Text, prompt: Prompt, most: int) -> TokenIds:
        """Encode one text or a pair with its prompt, as the model reads it. Otherwise it is like `encode`."""
        if self._messages:
            ids = self._messages.encode(self._normalized(text), prompt, most)
            return ids, [0] * len(ids)
        if isinstance(text, str):
            return self.encode(prompt.text + text, most)
        first, second = text
        return self.encode((prompt.text + first, second), most)

    def _normalized(self, text: Text) -> list[str]:
        parts = [text] if isinstance(text, str) else list(text)
        if self._lowers_case:
            parts = [part.lower() for part in parts]
        # Some systems save accents as separate marks, which few vocabularies know.
        composed = [unicodedata.normalize("NFC", part) for part in parts]
        if composed != parts:
            assume("accents", "joined to their letters (NFC) before tokenizing")
        return composed

    def decode(self, ids: list[int]) -> str:
        """Return the text of these token ids, without special tokens."""
        return self._engine.decode(ids)

    def opening(self) -> list[int]:
        """Return the tokens that are put before every text, such as a beginning-of-sequence mark."""
        marked, _ = self.encode(_PROBE)
        bare, _ = self.encode(_PROBE, special=False)
        if bare and bare[0] in marked:
            return marked[: marked.index(bare[0])]
        return []
