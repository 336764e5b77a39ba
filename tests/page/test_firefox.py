"""The main path in the system's Firefox. Playwright cannot drive an ESR build, so this speaks Marionette."""

import json
import shutil
import socket

import pytest

from support.requests import eventually
from support.scripted import Referee
from support.servers import Command, hosting

pytestmark = pytest.mark.slow

ENTER, HOME = "\ue007", "\ue011"


class Firefox:
    """WebDriver's commands, each as its length, a colon and JSON."""

    def __init__(self, stream):
        self._stream = stream
        self._read()  # the greeting
        self.do("NewSession")

    def _read(self):
        length = b""
        while (digit := self._stream.read(1)).isdigit():
            length += digit
        return json.loads(self._stream.read(int(length)))

    def do(self, command, **parameters):
        message = json.dumps([0, 1, f"WebDriver:{command}", parameters]).encode()
        self._stream.write(b"%d:%b" % (len(message), message))
        self._stream.flush()
        *_, error, result = self._read()
        assert not error, error
        return result.get("value")

    def wait_for(self, selector, words="", of="textContent"):
        script = f"const one = document.querySelector({selector!r});"
        script += f"return one && String(one.{of}).includes({words!r}) && one"
        return eventually(lambda: self.do("ExecuteScript", script=script, args=[]), seconds=60)

    def type(self, selector, keys):
        (element,) = self.wait_for(selector, "true", of="parentElement.checkVisibility()").values()
        self.do("ElementSendKeys", id=element, text=keys)


@pytest.fixture
def firefox(tmp_path_factory):
    if not (program := shutil.which("firefox") or shutil.which("firefox-esr")):
        pytest.skip("there is no Firefox on the PATH")
    profile = tmp_path_factory.mktemp("firefox")
    (profile / "user.js").write_text('user_pref("marionette.port", 0);')
    announced = profile / "MarionetteActivePort"
    with Command(program, "--headless", "--marionette", "--profile", profile):
        port = int(eventually(lambda: announced.exists() and announced.read_text(), seconds=120))
        with socket.create_connection(("127.0.0.1", port), 120) as connection, connection.makefile("rwb") as stream:
            yield Firefox(stream)


def test_attach_ask_slide_reload_and_compare(firefox, host, tap, picture, monkeypatch):
    monkeypatch.setattr(host.engine, "compare", (referee := Referee()).compare)
    referee.may_end.release()
    with hosting(host) as client:
        firefox.do("Navigate", url=str(client.base_url))
        firefox.type("#message [type=file]", str(picture))
        firefox.type("#message textarea", f"What is it?{ENTER}A draft")
        firefox.wait_for("#conversation .footnote", " 324 image tokens")
        firefox.type("#side [name=most_tokens] [type=range]", HOME)
        firefox.wait_for("#preview", "560 × 560 → 28 × 28")

        firefox.do("Refresh")
        firefox.wait_for("#message textarea", "A draft", of="value")
        firefox.wait_for("#conversation img", "560", of="naturalWidth")
        firefox.wait_for("#preview", "560 × 560 → 28 × 28")
        firefox.type("#conversation [name=compare]", ENTER)
        firefox.wait_for("#verdict", "The verdict on What is it?")
