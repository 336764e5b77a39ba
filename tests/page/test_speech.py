"""Speaking to the tiny VITA through a fake microphone, in a real Chromium."""

import io
import re

import av
import numpy as np
import pytest
from playwright.sync_api import expect

from support.servers import showing
from support.voice import speaking_copy

pytestmark = pytest.mark.slow

# Notes each stretch of sound that the page sends to the loudspeaker.
LISTENER = """
window.heard = [];
const start = AudioBufferSourceNode.prototype.start;
AudioBufferSourceNode.prototype.start = function (when) {
    if (this.context instanceof AudioContext) heard.push({when, buffer: this.buffer, context: this.context});
    return start.apply(this, arguments);
};"""


@pytest.fixture(scope="module")
def url(oracle, tmp_path_factory):
    with showing(speaking_copy(oracle, tmp_path_factory), {"max_new_tokens": 3}) as (_, client):
        yield client.base_url


def test_a_spoken_question_gets_text_and_playable_speech(visit, url):
    visitor = visit(url, script=LISTENER)
    page = visitor.page
    visitor.set("Temperature", 0)
    visitor.button("Record audio").click()
    expect(page.locator("#message")).to_contain_text(re.compile("0:0[2-9]"))
    visitor.button("Stop and attach").click()
    expect(visitor.preview).to_contain_text(re.compile(r"\d+ tokens · audio"))
    visitor.ask("")

    def samples(player):
        with av.open(io.BytesIO(page.request.get(player.evaluate("audio => audio.src")).body())) as file:
            frames = list(file.decode(audio=0))
        sound = np.concatenate([frame.to_ndarray()[0] for frame in frames])
        return sound / (2**15 if sound.dtype == np.int16 else 1), frames[0].rate

    assert abs(samples(visitor.questions.locator("audio"))[0]).max() > 0.05, "the microphone gave silence"
    assert re.search(r"\w", visitor.replies.locator("p").first.inner_text())
    speech, rate = samples(player := visitor.replies.locator("audio"))
    assert rate == 24_000 and len(speech) > rate and speech.any()

    page.wait_for_function("all => heard.reduce((sum, one) => sum + one.buffer.length, 0) >= all", arg=len(speech))
    stretches = page.evaluate("heard.map(one => [one.when, Array.from(one.buffer.getChannelData(0))])")
    assert len(stretches) > 1
    np.testing.assert_allclose(np.concatenate([sound for _, sound in stretches]), speech, atol=2**-15)
    ends = [when + len(sound) / rate for when, sound in stretches]
    assert all(when >= end - 1e-6 for (when, _), end in zip(stretches[1:], ends, strict=False))
    page.wait_for_function("heard[0].context.currentTime > heard[0].when")

    player.evaluate("audio => audio.play()")
    page.wait_for_function("audio => audio.currentTime > 0.2", arg=player.element_handle())
    assert page.evaluate("heard[0].context.state") == "closed", "two voices at once"


def test_replies_are_silent_on_request(visit, url):
    visitor = visit(url, script=LISTENER)
    visitor.page.get_by_label("Speak replies").uncheck()
    assert "tokens/s" in visitor.ask("Hello.")
    assert visitor.replies.locator("audio").count() == visitor.page.evaluate("heard.length") == 0
