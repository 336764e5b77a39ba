"""The page through nginx, with the configuration in docs/deployment.md."""

import socket
import threading

import pytest
from playwright.sync_api import expect

from support.servers import documented_proxy
from support.visitors import ADA, PREFIX

pytestmark = pytest.mark.slow


def test_a_picture_goes_up_and_a_reply_streams_while_one_replica_is_down(visit, client, tap, picture, tmp_path):
    with socket.socket() as down:
        down.bind(("127.0.0.1", 0))  # it never listens
        with documented_proxy(tmp_path, [down.getsockname()[1], client.base_url.port]) as proxy:
            visitor = visit(proxy.base_url.join(f"{PREFIX}/"), http_credentials=ADA, ignore_https_errors=True)
            tap.script = ["Noise.", may_end := threading.Event()]
            visitor.send("What is it?", picture)
            expect(visitor.replies).to_contain_text("Noise.")
            expect(visitor.stop).to_be_visible()
            may_end.set()
            visitor.wait_for("Noise.")
            expect(visitor.page.locator("#conversation img")).to_have_js_property("naturalWidth", 560)
            visitor.context.close()
