// Plays a reply's stretches of speech end to end, while more are being made.

import { urlOf } from "../browser/files.js";

export const speaker = {
  follow(id, playlist) {
    if (!playlist) return;
    if (id !== this.reply?.id) {
      this.hush();
      // At the speech's own rate, since stretches that are resampled one by one click where they join.
      const context = new AudioContext({ sampleRate: playlist.rate });
      this.reply = { id, context, known: 0, endsAt: 0, queue: Promise.resolve() };
    }
    const reply = this.reply;
    for (const file of playlist.files.slice(reply.known)) {
      reply.queue = reply.queue.then(() => this.append(reply, file)).catch(console.warn);
    }
    reply.known = playlist.files.length;
  },

  async append(reply, file) {
    const { context } = reply;
    if (context.state === "closed") return;
    const buffer = await context.decodeAudioData(await (await fetch(urlOf(file))).arrayBuffer());
    const source = new AudioBufferSourceNode(context, { buffer });
    const start = Math.max(reply.endsAt, context.currentTime);
    source.connect(context.destination);
    source.start(start);
    reply.endsAt = start + buffer.duration;
  },

  hush() {
    if (this.reply && this.reply.context.state !== "closed") this.reply.context.close();
  },
};

document.addEventListener("play", () => speaker.hush(), true);
document.addEventListener("click", ({ target }) => target.closest("#talk button:not([name=copy]), #speak") && speaker.hush(), true);
