from html import escape

import pytest

from modules.webui.markdown import render_markdown, sanitized, sanitized_markdown


@pytest.mark.parametrize("clean", [sanitized, sanitized_markdown])
@pytest.mark.parametrize(
    ("source", "gone"),
    [
        ("<script>alert(1)</script>", "alert"),
        ('<b onclick="alert(1)">a</b>', "alert"),
        ('<a href="javascript:alert(1)">a</a>', "alert"),
        ('<a href="data:text/html,a">a</a>', "data:"),
        ('<img src="https://example.invalid/a.png">', "example"),
        ('<audio src="//example.invalid/a.wav"></audio>', "example"),
        ('<img src="extensions/../logout">', "logout"),
        ('<p style="position: fixed; background: url(a)">a</p>', "fixed"),
        ('<span data-action="allow" class="button" id="send">a</span>', "="),
        ("</div></article><form><button>a</button></form>", "<form"),
    ],
)
def test_what_could_act_is_removed(clean, source, gone):
    assert gone not in clean(source)


def test_colours_pictures_and_sound_stay():
    source = '<span style="color:red" title="a">b</span><img src="data:image/png;base64,AA==">'
    source += '<audio src="extensions/voice/1.wav" controls=""></audio>'
    assert sanitized(source) == source


def test_what_the_model_wrote_reads_as_it_would_without_a_hook():
    text = "**a** <b>c</b> & `x < 'y'` $a<b$\n\n> quoted\n\n```python\nif a < b and c > \"&amp;\": pass\n```\n"
    assert sanitized_markdown(escape(text)) == render_markdown(text)
    assert "<i>mark</i>" in sanitized_markdown(f"{escape(text)}\n<i>mark</i>")


def test_code_cannot_land_in_an_attribute_that_was_left_open():
    assert "onclick" not in sanitized_markdown("<div title='\n\n`' onclick=a b='`\n\n<p>'></p></div>")
