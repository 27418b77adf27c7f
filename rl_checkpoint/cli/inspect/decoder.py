"""Token ids to text, straight from `tokenizer.json`: going through transformers would load torch."""

from itertools import groupby
from pathlib import Path

from rl_checkpoint.cli.extras import require
from rl_checkpoint.errors import InvalidValueError

_FILE = "tokenizer.json"


class Decoder:
    """Turns token ids into text. It uses only the `tokenizers` library, so torch is not loaded."""

    def __init__(self, name: str) -> None:
        require("transformers", "tokenizers", "huggingface_hub")
        from tokenizers import Tokenizer

        try:
            self._tokenizer = Tokenizer.from_file(_find(name))
        except Exception as error:  # tokenizers raises no narrower type.
            raise InvalidValueError(f"cannot load {_FILE} of {name}: {error}") from None

    def __call__(self, token_ids: list[int]) -> str:
        """With special tokens, and with a mark for each id that the tokenizer lacks and would drop."""
        runs = groupby(token_ids, lambda token: self._tokenizer.id_to_token(token) is not None)
        return "".join(
            self._tokenizer.decode(list(run), skip_special_tokens=False)
            if is_known
            else "".join(f"<id {token}>" for token in run)
            for is_known, run in runs
        )


def _find(name: str) -> str:
    path = Path(name)
    if path.exists() or name.startswith(("/", ".")):
        return str(path if path.is_file() else path / _FILE)
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(name, _FILE)
    return cached if isinstance(cached, str) else hf_hub_download(name, _FILE)
