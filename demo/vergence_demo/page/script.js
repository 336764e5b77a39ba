// The few things that must happen in the browser.
window.vergence = {
  shows: (selector) => Boolean(document.querySelector(selector)?.offsetParent),

  // The buttons that bubbles.py draws.
  watchConversation(trigger) {
    document.addEventListener("play", () => this.speaker.hush(), true);
    document.addEventListener("click", ({ target }) => {
      if (target.closest?.("#talk button:not([name=copy]), #speak")) this.speaker.hush();
    }, true);
    document.addEventListener("click", ({ target }) => {
      const button = target.closest?.("#conversation .actions button");
      if (!button) return;
      const turn = Number(button.value);
      if (button.name === "copy") this.copy(button);
      else if (button.name === "keep") trigger("edit", { turn: null });
      else trigger(button.name === "compare" ? "select" : button.name, { turn });
    });
  },

  watchPreview(element, trigger) {
    element.addEventListener("click", ({ target, clientX, clientY }) => {
      const button = target.closest(".files button");
      const box = target.closest(".overview")?.getBoundingClientRect();
      if (button) trigger("select", { file: Number(button.value) });
      if (box) trigger("select", { x: (clientX - box.left) / box.width, y: (clientY - box.top) / box.height });
    });
    element.addEventListener("keydown", (event) => {
      const [across, down] = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] }[event.key] ?? [];
      if (across === undefined || !event.target.matches(".overview")) return;
      event.preventDefault();
      const whole = event.target.querySelector("svg").viewBox.baseVal;
      const { x, y, width, height } = event.target.querySelector("rect").getBBox();
      trigger("select", { x: (x + (width * (1 + across)) / 2) / whole.width, y: (y + (height * (1 + down)) / 2) / whole.height });
    });
    // A redrawing may replace the element that has the focus.
    let focused;
    document.addEventListener("focusin", ({ target }) => (focused = target.matches("#preview .overview")));
    new MutationObserver(() => {
      if (focused && document.activeElement === document.body) element.querySelector(".overview")?.focus({ preventScroll: true });
    }).observe(element, { childList: true, subtree: true });
  },

  // `navigator.clipboard` is missing on a page that is served over plain HTTP.
  copy(button) {
    const write = (event) => {
      event.clipboardData.setData("text/plain", button.value);
      event.preventDefault();
    };
    document.addEventListener("copy", write, { once: true });
    button.textContent = document.execCommand("copy") ? "Copied" : "Not copied";
    document.removeEventListener("copy", write);
    setTimeout(() => (button.textContent = "Copy"), 1500);
  },

  // Plays a reply's stretches of speech end to end, while more are being made.
  speaker: {
    follow(playlist) {
      if (!playlist) return;
      const { rate, urls } = JSON.parse(playlist);
      if (urls[0] !== this.reply?.first) {
        this.hush();
        // At the speech's own rate, since stretches that are resampled one by one click where they join.
        const context = new AudioContext({ sampleRate: rate });
        this.reply = { first: urls[0], context, known: 0, endsAt: 0, queue: Promise.resolve() };
      }
      const reply = this.reply;
      for (const url of urls.slice(reply.known)) {
        reply.queue = reply.queue.then(() => this.append(reply, url)).catch(console.warn);
      }
      reply.known = urls.length;
    },

    async append(reply, url) {
      const { context } = reply;
      if (context.state === "closed") return;
      const buffer = await context.decodeAudioData(await (await fetch(url)).arrayBuffer());
      const source = new AudioBufferSourceNode(context, { buffer });
      const start = Math.max(reply.endsAt, context.currentTime);
      source.connect(context.destination);
      source.start(start);
      reply.endsAt = start + buffer.duration;
    },

    hush() {
      if (this.reply && this.reply.context.state !== "closed") this.reply.context.close();
    },
  },

  download(href) {
    if (href) Object.assign(document.createElement("a"), { href, download: "" }).click();
  },
};
