"""Text to token ids, and token ids to bytes."""

import functools
import json
import os
import re
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import regex
from tokenizers import AddedToken, decoders, pre_tokenizers
from tokenizers import Tokenizer as Backend

from epd.errors import StartupError
from epd.models.checkpoint import Checkpoint

PIECE_CHARACTERS = 1 << 13

_TAG = re.compile(r"<.+>")


class Tokenizer:
    """Safe to use from several threads, and releases the GIL while it encodes."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        # This class takes tokenizer.json as it is and, unlike AutoTokenizer, imports no torch.
        from transformers import PreTrainedTokenizerFast

        older: dict[str, Any] = {}
        if not (checkpoint.folder / "tokenizer.json").is_file():
            older["tokenizer_object"] = Backend.from_str(checkpoint.tokenizer_json())
        self.transformers: Any = PreTrainedTokenizerFast.from_pretrained(checkpoint.folder, **older)
        self._backend: Backend = self.transformers.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        _follow_llama_config(self._backend, checkpoint)
        description = json.loads(self._backend.to_str())

        self._added = self._backend.get_added_tokens_decoder()
        self.added = {token.content: id_ for id_, token in self._added.items()}
        self.special = {t.content: id_ for id_, t in self._added.items() if t.special}
        self.controls = self.special | {
            t: id_ for t, id_ in self.added.items() if _TAG.fullmatch(t)
        }
        """The special tokens, and tags such as Qwen's <think>, which it does not call special."""
        self.special_ids = frozenset(self.special.values())
        self._control_ids = set(self.controls.values())
        self._speller = _Speller(description, self.controls)
        self.longest_token = max(map(len, self._backend.get_vocab()))
        decoder = json.dumps(description["decoder"])
        self.adds_leading_space = "ByteLevel" not in decoder
        self._piece_bytes = _piece_decoder(decoder)
        self.token_bytes = functools.cache(self._token_bytes)

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        """Special tokens in `text` become their ids."""
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return encoding.ids

    def count(self, text: str, enough: int) -> tuple[int, int]:
        """At least and at most how many tokens it has. It stops early once there are `enough`."""
        count = doubt = 0
        for start in range(0, len(text), PIECE_CHARACTERS):
            count += len(self.encode(text[start : start + PIECE_CHARACTERS]))
            doubt += self.longest_token  # a cut may leave a token in single characters
            if count - doubt >= enough:
                break
        return count - doubt, count + doubt

    def encode_wedged(self, text: str, wedge: str) -> list[int]:
        """Control tokens that `wedge` breaks up are mended, and spelt out like any other text."""
        return self._speller.encode(text, wedge) if wedge in text else self.encode(text)

    def encode_plain(self, text: str) -> list[int]:
        """Control tokens are spelt out like any other text."""
        return self._speller.spell(text)

    def decode(self, tokens: Sequence[int]) -> str:
        """Special tokens are kept."""
        return str(self._backend.decode(list(tokens), skip_special_tokens=False))

    def piece(self, token: int) -> str:
        """The token as the vocabulary spells it."""
        return str(self._backend.id_to_token(token) or "")

    def is_special(self, token: int) -> bool:
        return token in self.special_ids

    def is_control(self, token: int) -> bool:
        return token in self._control_ids

    def _token_bytes(self, token: int) -> bytes:
        """Empty for the ids that pad a model's vocabulary past its tokenizer's."""
        if token in self._added:
            return str(self._added[token].content).encode()
        return self._piece_bytes(self.piece(token))


class _Speller:
    """A tokenizer that knows the control tokens only under secret names.

    Encoding the text between them piece by piece would be simpler, but SentencePiece treats the
    start of a text differently, and a token may swallow the blanks beside it.
    """

    def __init__(self, description: dict[str, Any], controls: Mapping[str, int]) -> None:
        entries = description["added_tokens"]
        marked = [entry | {"special": entry["content"] in controls} for entry in entries]
        self._backend = Backend.from_str(json.dumps(description | {"added_tokens": marked}))
        self._backend.encode_special_tokens = True
        secret = secrets.token_hex(8)
        self._aliases = {text: f"<{secret}:{id_}>" for text, id_ in controls.items()}
        habits = ("single_word", "lstrip", "rstrip", "normalized")
        self._backend.add_tokens(
            [
                AddedToken(self._aliases[entry["content"]], **{h: entry[h] for h in habits})
                for entry in entries
                if entry["content"] in controls
            ]
        )
        self._ids = {self._backend.token_to_id(self._aliases[t]): i for t, i in controls.items()}
        self._controls = regex.compile(any_of(controls))

    def encode(self, text: str, wedge: str) -> list[int]:
        text = self._controls.sub(lambda match: self._aliases[match[0]], text, concurrent=True)
        return [self._ids.get(token, token) for token in self.spell(text.replace(wedge, ""))]

    def spell(self, text: str) -> list[int]:
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=False)
        return encoding.ids


def any_of(strings: Iterable[str]) -> str:
    """A pattern for the longest of `strings` that matches."""
    return "|".join(map(re.escape, sorted(strings, key=len, reverse=True))) or "(?!)"


def _follow_llama_config(backend: Backend, checkpoint: Checkpoint) -> None:
    """Llama 2's tokenizer.json puts a space after every special token, whatever its config says.

    As in transformers, the config decides.
    """
    config = checkpoint.read_json("tokenizer_config.json")
    is_llama = config.get("tokenizer_class") in ("LlamaTokenizer", "LlamaTokenizerFast")
    if not is_llama or "ByteLevel" in repr(backend.decoder):
        return
    steps = [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse()]
    scheme = "never"
    if config.get("add_prefix_space") is not False:
        scheme = "always" if config.get("legacy") else "first"
        steps.append(decoders.Strip(" ", 1, 0))
    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    backend.decoder = decoders.Sequence(steps)


def _piece_decoder(decoder: str) -> Callable[[str], bytes]:
    if "ByteLevel" in decoder:
        # Printable bytes stand for themselves, and the others for the characters from 256 on.
        printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
        others = [byte for byte in range(256) if byte not in printable]
        table = dict(enumerate(others, start=256))
        return lambda piece: piece.translate(table).encode("latin-1", errors="replace")
    if "ByteFallback" in decoder or "Metaspace" in decoder:
        return _sentencepiece_bytes
    raise StartupError("only byte-level and SentencePiece tokenizers are supported")


def _sentencepiece_bytes(piece: str) -> bytes:
    if re.fullmatch("<0x[0-9A-F]{2}>", piece):
        return bytes.fromhex(piece[3:5])
    return piece.replace("\u2581", " ").encode()
