"""What each thing that a request brings takes in the gateway's memory, in bytes.

These are measured peaks, rounded up. tests/api/test_costs.py measures them again.
"""

RECEIVED_MESSAGE_BYTE = 3
"""gRPC copies a message twice before it hands it over."""

PARSED_BYTE = 2
PARSED_TEXT_BYTE = 8
"""On top of that. One emoji makes Python keep a whole string at four bytes a character."""
PARSED_VALUE = 160
"""A string, an array or an object counts as eight."""

DECODED_FILE_BYTE = 7
"""A text file's string may be widened twice as it is decoded, to four bytes a character."""

RENDERED_VALUE = 256
RENDERED_CHARACTER = 64
DETOKENISED_TOKEN = 128
DETOKENISED_BYTE = 16
LISTED_TOKEN = 48


def tokenising(utf8_bytes: int, tokens: int | None = None) -> int:
    """The tokenizer keeps offsets for each byte, and several strings for each word."""
    return 128 * utf8_bytes + 288 * (utf8_bytes if tokens is None else tokens)


PROMPT_TOKEN = 128
"""In the plan, its message and its keys."""

CHOICE = 96 << 10
"""Its tasks and its calls to workers."""
CHOICE_PLAN_NUMBER = 20
"""Each call carries the plan: its tokens, and its positions unless they are plain."""
CHOICE_PREDICTED_TOKEN = 32
CHOICE_UNIT = 1024
CHOICE_GRAMMAR_CHARACTER = 6
CHOICE_BIAS_OR_TOOL = 160
CHOICE_ECHOED_CHARACTER = 24
GENERATED_TOKEN = 64
"""It is kept so that the choice can resume, and is then part of a new plan."""

BACKLOG = 256 << 10
"""The most that a choice's tokens may take while they wait for a slow reader."""


def waiting_token(logprobs: int | None) -> int:
    """`logprobs` is the number of alternatives that come with it."""
    return 192 if logprobs is None else 256 + 128 * logprobs


COLLECTED_TEXT_BYTE = 6
"""Of an answer that is not streamed. In the end it is made a string, and that is made JSON."""
COLLECTED_CALL = 1024
USUAL_TOKEN_BYTES = 5


def scored_token(logprobs: int) -> int:
    """Of a prompt. Its logprobs are kept as arrays until the request ends."""
    return 8 + 8 * logprobs


def collected_token(logprobs: int | None) -> int:
    """Without its text."""
    return 5 if logprobs is None else 11 + 9 * logprobs
