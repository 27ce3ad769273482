from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders

from loadbay.models.llm.detokenizer import Detokenizer

TEXT = st.text("ab é€😀", max_size=30)


def decode(tokens):
    return bytes(tokens).decode(errors="replace")


def spoken(tokens, prompt=b"", stop=()):
    """The text after each token, and at the end."""
    transcript, states = Detokenizer(decode, list(prompt), stop), []
    for token in tokens:
        transcript.add(token)
        states.append(transcript.text)
        if transcript.stopped:
            break
    transcript.close()
    return states, transcript.text


@given(TEXT, TEXT)
def test_text_comes_in_whole_characters(prompt, text):
    states, final = spoken(text.encode(), prompt.encode())
    assert final == text
    assert all(text.startswith(state) for state in states)


@given(TEXT, st.lists(st.text("ab é😀", min_size=1, max_size=3), max_size=3))
def test_text_ends_before_the_first_stop_string_to_be_completed(text, stop):
    ends = [(text.index(one) + len(one), text.index(one)) for one in stop if one in text]
    wanted = text[: min(ends)[1]] if ends else text
    states, final = spoken(text.encode(), stop=stop)
    assert final == wanted
    assert all(wanted.startswith(state) for state in states)


@given(st.binary(max_size=20))
def test_bytes_that_are_no_character_are_spelt_as_by_one_decode(data):
    assert spoken(data)[1] == decode(data)


@given(TEXT, TEXT)
def test_prompt_that_ends_in_fallback_bytes_does_not_spoil_the_answer(prompt, text):
    def spell(tokens):
        return decoders.ByteFallback().decode([f"<0x{token:02X}>" for token in tokens])

    transcript = Detokenizer(spell, list(prompt.encode()), ())
    for token in text.encode():
        transcript.add(token)
    assert transcript.text == text
