"""Chats to tokens and tokens to text, against transformers' own."""

import json
import random
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from epd.models.checkpoint import Checkpoint
from epd.models.registry import open_model
from epd_gateway.request import ChatOptions, Image, Message, Options
from epd_gateway.text.chat import ChatTemplate
from epd_gateway.text.detokenizer import Detokenizer
from epd_gateway.text.tokenizer import Tokenizer

VLM, LLM = "HuggingFaceTB/SmolVLM-256M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = [
    "cat",
    "It's",
    " ",
    "  ",
    "   ",
    "\n",
    "\t",
    "7",
    "2024",
    "3.14",
    "é",
    "🙂",
    "猫",
    "<",
    "a<b",
]
IMAGE = Image(b"", "low", "")


@pytest.fixture(scope="module", params=[VLM, LLM])
def real(request):
    from transformers import AutoTokenizer

    model = open_model(request.param, weights=False)
    tokenizer = Tokenizer(model.checkpoint)
    theirs = AutoTokenizer.from_pretrained(model.checkpoint.folder)
    return model, tokenizer, ChatTemplate(model, tokenizer), theirs


def test_chats_have_the_tokens_that_transformers_gives(real):
    """Before a digit, AutoTokenizer cuts a run of blanks otherwise than tokenizer.json says to.

    It rebuilds a GPT-2 pre-tokenizer, without the file's step for digits. The file is the rule.
    """
    from transformers import PreTrainedTokenizerFast

    model, _, template, auto = real
    faithful = PreTrainedTokenizerFast.from_pretrained(model.checkpoint.folder)
    source = model.checkpoint.read_json("chat_template.json").get("chat_template")
    rng = random.Random(0)
    for _ in range(200):
        roles = ["system", "user", "assistant", "user"][rng.randrange(2) : rng.choice([2, 4])]
        texts = ["".join(rng.choices(WORDS, k=rng.randrange(1, 9))) for _ in roles]
        chat = [
            {"role": role, "content": [{"type": "text", "text": text}] if model.vision else text}
            for role, text in zip(roles, texts, strict=True)
        ]
        messages = [Message(role, (text,)) for role, text in zip(roles, texts, strict=True)]
        tokens = template.encode(messages, [], ChatOptions())
        options = {"chat_template": source, "add_generation_prompt": True, "return_dict": False}
        assert tokens == faithful.apply_chat_template(chat, **options), texts
        if not re.search(r"\s\s\d", auto.decode(tokens)):
            assert tokens == auto.apply_chat_template(chat, **options), texts


def test_the_history_is_what_comes_before_the_generation_prompt(real):
    template, chat = real[2], [Message("user", ("What is 7 + 7?",))]
    unasked = ChatOptions(add_generation_prompt=False)
    tokens, history = (template.encode(chat, [], options) for options in (ChatOptions(), unasked))
    assert tokens[: template.history_len(tokens, ChatOptions())] == history
    assert template.history_len(history, unasked) == 0


@pytest.mark.parametrize("parts", [("a {} b",), ("{}{}",), ("<end_of_", "utterance>")])
def test_a_typed_marker_is_spelt_out(real, parts):
    model, tokenizer, template, theirs = real
    markers = ["<|im_start|>", "<image>", "<end_of_utterance>"] if model.vision else ["<|im_end|>"]
    media, texts = ((IMAGE,), ["<image>"]) if model.vision else ((), [])
    plain = template.encode([Message("user", (*media, "x"))], texts, ChatOptions())
    for marker in markers:
        typed = tuple(part.replace("{}", marker) for part in parts)
        tokens = template.encode([Message("user", (*media, *typed))], texts, ChatOptions())
        assert list(filter(tokenizer.is_special, tokens)) == list(
            filter(tokenizer.is_special, plain)
        )
        assert ("" if model.vision else "\n").join(typed) in theirs.decode(tokens)


def streamed(tokenizer, tokens, drop_space=False, **options):
    detokenizer, pieces = Detokenizer(tokenizer, Options(**options), drop_space), []
    for token in tokens:
        pieces.append(detokenizer.push(token))
        if detokenizer.stopped_by:
            break
    return "".join(pieces) + detokenizer.finish()


@given(st.text())
def test_byte_level_tokens_stream_back_to_their_text(real, text):
    tokenizer = real[1]
    tokens = tokenizer.encode_wedged(text.replace("<", "<#wedge#"), "#wedge#")
    assert streamed(tokenizer, tokens) == real[3].decode(tokens, clean_up_tokenization_spaces=False)


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    """Laid out as Llama 2's is: spaces as ▁, and bytes for what the vocabulary lacks."""
    pieces = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "ab"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    backend = Backend(models.BPE(vocabulary, [("▁", "a"), ("a", "b")], byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    backend.add_special_tokens(["</s>"])
    folder = tmp_path_factory.mktemp("sentencepiece")
    backend.save(str(folder / "tokenizer.json"))
    return Tokenizer(Checkpoint(folder))


@given(st.lists(st.sampled_from(["a", "b", " ", "\n", "🙂", "é", "</s>"])).map("".join))
def test_sentencepiece_tokens_stream_as_transformers_decodes_them(sentencepiece, text):
    tokens = sentencepiece.encode(text)
    expected = sentencepiece.transformers.decode(tokens, skip_special_tokens=True)
    assert sentencepiece.adds_leading_space
    assert streamed(sentencepiece, tokens, drop_space=True) == expected


@pytest.mark.parametrize(
    "config", [{"legacy": False}, {"legacy": True}, {}, {"add_prefix_space": False}], ids=str
)
def test_llama_2s_tokenizer_follows_its_config_as_in_transformers(sentencepiece, tmp_path, config):
    """The file is TinyLlama's kind, which puts a space before the text after each special token."""
    from transformers import AutoTokenizer

    backend = Backend.from_str(sentencepiece.transformers.backend_tokenizer.to_str())
    backend.add_special_tokens(["<unk>", "<s>"])
    backend.pre_tokenizer = None
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    start = [("<s>", backend.token_to_id("<s>"))]
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=start)
    backend.save(str(tmp_path / "tokenizer.json"))
    config = config | {"tokenizer_class": "LlamaTokenizer"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')

    ours, theirs = Tokenizer(Checkpoint(tmp_path)), AutoTokenizer.from_pretrained(tmp_path)
    for text in ("a</s>\nb<", " a </s> ab<", "<s>a</s>a</s><"):
        tokens = theirs.encode(text)
        assert ours.encode(text, add_special_tokens=True) == tokens
        assert ours.encode_wedged(f"{text}#", "#") == tokens[1:]
        assert ours.decode(tokens) == theirs.decode(tokens)


@given(st.text("ab🙂", max_size=12), st.text("ab🙂", min_size=1, max_size=4), st.integers(0, 40))
def test_a_stream_ends_at_its_stop_string_and_never_inside_a_character(
    sentencepiece, text, stop, limit
):
    tokens = sentencepiece.encode(text)[:limit]
    whole = b"".join(map(sentencepiece.token_bytes, tokens)).decode(errors="ignore")
    assert streamed(sentencepiece, tokens, stop=stop) == whole.partition(stop)[0]
