// Talking to the server. Each request stands alone, so a dropped connection or a restart breaks none that follows.

import { browserStore } from "./store.js";
import { View, frame, html, onRedraw, redraw, show } from "./views.js";

const IDLE_MS = 1500;
const PATIENCE_MS = 20_000;
const UNREACHABLE = "The server cannot be reached.";

export const address = (route) => new URL(`../../${route}`, import.meta.url).href;
export class Refusal extends Error {}
export class Unreachable extends Refusal {
  message = UNREACHABLE;
}
export let isOnline = true;

/** Posts JSON or a file. Whatever goes wrong is a `Refusal`, with a sentence for the visitor. */
export async function call(route, body = {}, signal = undefined) {
  const json = () => JSON.stringify(body, (_, value) => value?.toWellFormed?.() ?? value);
  const request = body instanceof Blob ? { body } : { body: json(), headers: { "content-type": "application/json" } };
  let response, answer;
  try {
    response = await fetch(address(route), { method: "POST", signal, ...request });
    answer = await response.json();
  } catch {
    if (response?.status === 413) throw new Refusal("It is larger than the proxy before the server allows.");
    throw new Unreachable();
  }
  if (!response.ok) throw new Refusal(answer.refusal ?? `The server answered with status ${response.status}.`);
  return answer;
}

const topics = new Map();
let interruption = new AbortController();

/** What the server last said of a topic, or `undefined`. It is followed for as long as some view asks for it. */
export function topic(name) {
  if (!topics.has(name)) {
    topics.set(name, { tag: "" });
    refresh();
  }
  return Object.assign(topics.get(name), { frame }).value;
}

/** Asks for news now. */
export function refresh() {
  interruption.abort();
}

async function followNews() {
  for (;;) {
    const { signal } = (interruption = new AbortController());
    topics.forEach((one, name) => one.frame === frame || topics.delete(name));
    const tags = Object.fromEntries([...topics].map(([name, { tag }]) => [name, tag]));
    const asked = { tags, fields: browserStore.get("fields") ?? {} };
    const news = await call("news", asked, AbortSignal.any([signal, AbortSignal.timeout(PATIENCE_MS)])).catch(() => null);
    if (signal.aborted) continue;
    const changes = Object.entries(news?.changed ?? {});
    for (const [name, change] of changes) Object.assign(topics.get(name) ?? {}, change);
    if (changes.length || isOnline !== Boolean(news)) redraw();
    isOnline = Boolean(news);
    // While work runs the server sets the pace, since a browser slows the timers of a tab that is out of sight.
    await new Promise((resume) => {
      signal.addEventListener("abort", resume);
      if (news?.busy) resume();
      else setTimeout(resume, IDLE_MS);
    });
  }
}

/** The facts of the model that is serving. Its `id` also changes when the server restarts. */
export const model = () => topic("model");

/** A question whose answer follows from its body and the model. One is under way at a time, and the last one wins. */
export class Query {
  #route;
  #asked;
  #isBusy = false;

  constructor(route) {
    this.#route = route;
  }

  /** Returns the latest answer, or `{refusal}`. `isCurrent` tells whether it is the answer to this body. */
  ask(body) {
    const key = JSON.stringify([model()?.id, body]);
    if (key !== this.#asked && !this.#isBusy && isOnline && model()) this.#send(key, body);
    this.isCurrent = key === this.#asked;
    return this.answer;
  }

  forget() {
    this.answer = this.#asked = undefined;
  }

  async #send(key, body) {
    this.#isBusy = true;
    try {
      [this.answer, this.#asked] = [await call(this.#route, body), key];
    } catch (error) {
      if (error instanceof Unreachable) await new Promise((resume) => setTimeout(resume, IDLE_MS));
      else [this.answer, this.#asked] = [{ refusal: error.message }, key];
    }
    this.#isBusy = false;
    redraw();
  }
}

/** Shows a topic whose value is HTML. */
class LiveView extends View {
  draw() {
    show(this, topic(this.getAttribute("topic")) ?? "");
  }
}

class StatusLine extends View {
  draw() {
    const lost = html`<p class="status bad" role="status"><strong>${UNREACHABLE}</strong><span>What you wrote is
      kept, and the page goes on when the server is back.</span></p>`;
    const status = topic("status") ?? "";
    show(this, isOnline ? status : lost);
  }
}

customElements.define("live-view", LiveView);
customElements.define("status-line", StatusLine);
for (const event of ["online", "offline"]) addEventListener(event, refresh);
document.addEventListener("visibilitychange", refresh);
onRedraw(model);
queueMicrotask(followNews);
