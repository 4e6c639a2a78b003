"""Text to token ids, and token ids to bytes."""

import json
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

from tokenizers import Tokenizer as Backend

from epd.errors import StartupError
from epd.models.checkpoint import Checkpoint


class Tokenizer:
    """Safe to use from several threads, and releases the GIL while it encodes."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        # This class takes tokenizer.json as it is and, unlike AutoTokenizer, imports no torch.
        from transformers import PreTrainedTokenizerFast

        if not (checkpoint.folder / "tokenizer.json").is_file():
            raise StartupError(f"{checkpoint.folder} has no tokenizer.json")
        self.transformers: Any = PreTrainedTokenizerFast.from_pretrained(checkpoint.folder)
        self._backend: Backend = self.transformers.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        description = self._backend.to_str()
        self._literal = Backend.from_str(description)
        self._literal.encode_special_tokens = True

        self._added = self._backend.get_added_tokens_decoder()
        self.added = {token.content: id_ for id_, token in self._added.items()}
        self.special = {t.content: id_ for id_, t in self._added.items() if t.special}
        self.longest_token = max(map(len, self._backend.get_vocab()))
        decoder = json.dumps(json.loads(description)["decoder"])
        self.adds_leading_space = "ByteLevel" not in decoder
        self._piece_bytes = _piece_decoder(decoder)

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        """Special tokens in `text` become their ids."""
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def encode_literally(self, text: str) -> list[int]:
        """Special tokens in `text` are spelt out like any other text."""
        return list(self._literal.encode_batch_fast([text], add_special_tokens=False)[0].ids)

    def decode(self, tokens: Sequence[int]) -> str:
        """Special tokens are kept."""
        return str(self._backend.decode(list(tokens), skip_special_tokens=False))

    def piece(self, token: int) -> str:
        """The token as the vocabulary spells it."""
        return str(self._backend.id_to_token(token) or "")

    def is_special(self, token: int) -> bool:
        return token in self._added and bool(self._added[token].special)

    def token_bytes(self, token: int) -> bytes:
        """Empty for the ids that pad a model's vocabulary past its tokenizer's."""
        if token in self._added:
            return str(self._added[token].content).encode()
        return self._piece_bytes(self.piece(token))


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
