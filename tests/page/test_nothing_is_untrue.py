"""What the Chat tab shows is what the engine got and gave, in a real Chromium."""

import re

import pytest
from markdown_it import MarkdownIt
from playwright.sync_api import expect

from support.recordings import film, numbered
from support.requests import noise

pytestmark = pytest.mark.slow


def test_a_number_is_shown_as_the_model_wrote_it(visitor, tap):
    tap.script = ["48213907."]
    visitor.ask("Which number?")
    expect(visitor.replies).to_contain_text("48213907.")
    marker, row = visitor.replies.get_by_text("48213907.").bounding_box(), visitor.replies.bounding_box()
    assert marker["x"] >= row["x"]
    tap.script = ["3. c\n7. g\n\n2*3*4 &lt;"]
    visitor.ask("And these?")
    expect(visitor.replies.last).to_contain_text("3. c 7. g 2*3*4 &lt;", use_inner_text=True)


def test_the_panel_counts_two_videos_as_the_request_does(visitor, tap, tmp_path):
    for seconds in (60, 55):
        (tmp_path / f"{seconds}.mp4").write_bytes(film(numbered(2 * seconds, (224, 224)), "mp4", "libx264", rate=2))
    visitor.attach(tmp_path / "60.mp4", tmp_path / "55.mp4")
    expect(visitor.preview.locator(".frames img").first).to_be_visible()
    expect(visitor.preview.locator(".files button")).to_have_count(2)
    visitor.ask("")
    prompt = tap.prompts[-1]
    visitor.button("Undo").click()
    expect(visitor.preview).to_contain_text(f"{prompt.image_tokens:,} ")
    expect(visitor.preview).to_contain_text(f"takes {prompt.length:,} of the context's 4,096 tokens")
    expect(visitor.preview.locator(".tokens")).to_have_text(f"{prompt.media[1].tokens:,} tokens")
    visitor.ask("What happens?")
    expect(visitor.talk.locator("video").first).to_have_js_property("duration", 60)


def test_markers_count_and_a_refusal_names_the_pages_own_control(visitor, tap, tmp_path):
    noise(476, 560).save(tmp_path / "page.png")  # 340 tokens, so twelve leave 16 for their 24 markers
    visitor.set("Most tokens", 500)
    visitor.attach(*[tmp_path / "page.png"] * 12)
    expect(visitor.preview).to_contain_text(re.compile("It would be refused.*Lower “Most tokens for an image”"))
    visitor.send("Read.")
    expect(visitor.notes).to_contain_text(re.compile("4,?080 image tokens.*Lower “Most tokens for an image”"))
    assert "max_pixels" not in visitor.page.locator("#chat").inner_text()
    visitor.set("Most tokens", 330)
    expect(visitor.preview).not_to_contain_text("refused")
    assert " image tokens" in visitor.ask("Read.")

    visitor.box.fill("b" * 1000)
    expect(visitor.preview).to_contain_text("The oldest turn no longer fits, and would be left out")
    assert "The oldest turn no longer fits" in visitor.ask("b" * 1000)


@pytest.mark.parametrize(
    ("label", "typed", "setting", "used", "shown"),
    [("Temperature", "0,7", "temperature", 0.7, "0.7"), ("Longest reply", "", "max_tokens", 1024, "1024")],
)
def test_a_number_is_read_as_it_was_meant(visitor, tap, label, typed, setting, used, shown):
    visitor.set(label, 1)
    visitor.set(label, typed)
    visitor.ask("First.")
    assert getattr(tap.samplings[-1], setting) == used
    expect(visitor.field(label)).to_have_value(shown)


def test_a_number_out_of_range_is_refused_with_the_range(visitor, tap):
    visitor.set("Temperature", 5)
    expect(visitor.page.locator("#side")).to_contain_text("must be a number from 0 to 2, not “5”")
    visitor.send("First.")
    expect(visitor.notes).to_contain_text("from 0 to 2")
    expect(visitor.field("Temperature")).to_have_value("5")
    assert not tap.prompts


def test_a_seed_of_minus_one_is_a_new_one_each_time(visitor, tap):
    visitor.set("Seed", -1)
    visitor.ask("First.")
    visitor.ask("Second.")
    assert tap.samplings[0].seed != tap.samplings[1].seed


def test_the_magnifier_keeps_a_tall_pictures_shape(visitor, tmp_path):
    noise(80, 200).save(tmp_path / "tall.png")
    visitor.attach(tmp_path / "tall.png")
    expect(yours := visitor.preview.get_by_alt_text("Yours, at full size")).to_have_js_property("naturalWidth", 80)
    shape = 80 / yours.evaluate("image => image.naturalHeight")
    for crop in (yours, visitor.preview.get_by_alt_text("What the model gets")):
        assert crop.bounding_box()["width"] / crop.bounding_box()["height"] == pytest.approx(shape, rel=0.02)


def test_an_export_closes_a_cut_off_code_block(visitor, tap):
    tap.script = ["````python\nprint(1"]
    visitor.ask("First.")
    visitor.ask("Second.")
    tokens = MarkdownIt().parse(visitor.download("Export Markdown"))
    assert [token.content for token in tokens if token.type == "fence"] == ["print(1\n"] * 2


def test_an_export_that_the_api_would_refuse_comes_with_a_warning(visitor, tap):
    visitor.ask("a" * 2500)
    visitor.ask("b" * 2500)
    assert "a" * 2500 in visitor.download("Export JSON")
    expect(visitor.notes).to_contain_text(re.compile("API would refuse it.*context of 4,?096"))
