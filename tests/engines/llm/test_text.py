import hypothesis.strategies as st
from hypothesis import example, given, settings
from tokenizers import Tokenizer, decoders, models

from flyteplugins.batching.engines.llm.options import Options
from flyteplugins.batching.engines.llm.prompts import Generate
from flyteplugins.batching.engines.llm.text import Output
from tests.tiny_models import tiny_tokenizer

END = 2
TEXT = st.text("the é日🙂", max_size=12)
seeded = settings(derandomize=True, deadline=None, max_examples=300)


def encode(text):
    return tiny_tokenizer().encode(text, add_special_tokens=False)


def write(tokens, prompt="", stream=True, **options):
    output = Output(Generate([1, *encode(prompt)], Options(**options)), tiny_tokenizer(), {END})
    pieces = []
    for token in tokens:
        over = output.add(token)
        pieces.append(output.take_text() if stream else "")
        if over:
            return pieces, output.completion()
    raise AssertionError("the output never ended")


@seeded
@given(prompt=TEXT, text=TEXT, stop=st.lists(st.text("the 日", min_size=1, max_size=3), max_size=1))
def test_pieces_never_split_a_character_or_show_a_stop_string(prompt, text, stop):
    tokens = [*encode(text), END]
    pieces, completion = write(tokens, prompt, stop=tuple(stop))
    assert "".join(pieces) == completion.text == (text.partition(stop[0])[0] if stop else text)
    assert completion == write(tokens, prompt, stream=False, stop=tuple(stop))[1]


@seeded
@given(tokens=st.lists(st.integers(3, 303), min_size=1, max_size=20))
def test_any_tokens_stream_as_they_decode(tokens):
    pieces, completion = write(tokens, max_tokens=len(tokens))
    assert "".join(pieces) == completion.text == tiny_tokenizer().decode(tokens, skip_special_tokens=True)


@seeded
@given(prompt=TEXT, text=TEXT, stream=st.booleans())
@example(prompt="日日", text="🙂e", stream=False)
def test_characters_spelled_in_bytes_survive_a_context_that_starts_inside_one(prompt, text, stream):
    """As in Llama 2, Mistral and Phi-3, where one stray byte spoils the whole run of bytes that it is in."""
    vocabulary = [*(f"<0x{byte:02X}>" for byte in range(256)), *"the "]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(vocabulary)}, [], byte_fallback=True))
    tokenizer.decoder = decoders.ByteFallback()
    output, pieces = Output(Generate(tokenizer.encode(prompt).ids, Options()), tokenizer, {END}), []
    for token in [*tokenizer.encode(text).ids, END]:
        output.add(token)
        pieces.append(output.take_text() if stream else "")
    assert "".join([*pieces, output.take_text()]) == output.completion().text == text


def test_the_earliest_stop_string_ends_the_output_even_on_its_last_token():
    _, completion = write(encode("the quick"), stop=("ck", "ui"), max_tokens=len(encode("the quick")))
    assert (completion.text, completion.finish_reason) == ("the q", "stop")


def test_the_end_token_is_in_the_ids_and_not_in_the_text_unless_it_is_ignored():
    tokens = [*encode("a"), END, *encode("b")]
    ended, ignored = (write(tokens, max_tokens=3, ignore_eos=ignore)[1] for ignore in (False, True))
    assert (ended.text, ended.token_ids, ended.finish_reason) == ("a", tokens[:2], "stop")
    assert (ignored.text, ignored.token_ids, ignored.finish_reason) == ("ab", tokens, "length")
