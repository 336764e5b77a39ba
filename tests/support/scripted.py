"""Stands between the page and its engine: notes what is asked, and can answer with given words."""

import threading
import time

from vergence import Piece, Reply, Stream
from vergence.replies import Mailbox

TOKENS_A_SECOND = 500


class Tap:
    def __init__(self, engine):
        self, self._submit = engine, engine.submit
        self.prompts, self.samplings = [], []
        self.script = None  # the tokens of every later reply
        self.may_end = threading.Event()  # until it is set, a scripted reply stays open after its last token
        self.may_end.set()

    @property
    def last_text(self):
        return self.tokenizer.decode(self.prompts[-1].token_ids)

    def submit(self, prompt, sampling, **more):
        self.prompts.append(prompt)
        self.samplings.append(sampling)
        if self.script is None:
            return self._submit(prompt, sampling, **more)
        mailbox, cancelled = Mailbox(), threading.Event()
        threading.Thread(target=self._recite, args=(self.script, mailbox, cancelled), daemon=True).start()
        return Stream(mailbox, cancelled.set)

    def _recite(self, tokens, mailbox, cancelled):
        start, said = time.monotonic(), []
        for token in tokens:
            if cancelled.wait(start + len(said) / TOKENS_A_SECOND - time.monotonic()):
                break
            said.append(token)
            mailbox.put(Piece(token, [0]))
        while not (cancelled.is_set() or self.may_end.wait(0.01)):
            pass
        reason, seconds = "cancelled" if cancelled.is_set() else "stop", time.monotonic() - start
        mailbox.put(Piece("", reply=Reply("".join(said), [0] * len(said), [0], reason, [], [], 0, 0, 0, seconds)))
