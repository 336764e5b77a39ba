// What the visitor wrote lives here, in the browser, and is saved at every change. The server keeps none of it.

import { redraw } from "./views.js";

const VERSION = 1;
const PREFIX = `vergence:${new URL("../../..", import.meta.url).pathname}:`; // servers behind one proxy share an origin

class Store {
  #values = new Map();
  #unsaved = new Set();
  #area;

  constructor(area) {
    try {
      this.#area = window[area];
      Object.keys(this.#area).forEach((key) => this.#load(key));
    } catch {} // the browser blocks storage, which the first `set` reports
    addEventListener("storage", ({ storageArea, key }) => {
      if (storageArea !== this.#area) return;
      if (key === null) this.#values.clear();
      else this.#load(key);
      redraw();
    });
  }

  get isSaved() {
    return this.#unsaved.size === 0;
  }

  get(key) {
    return this.#values.get(key);
  }

  all(start) {
    return [...this.#values].filter(([key]) => key.startsWith(start)).map(([, value]) => value);
  }

  /** `undefined` deletes. */
  set(key, value) {
    if (value === undefined) this.#values.delete(key);
    else this.#values.set(key, value);
    for (const waiting of [key, ...this.#unsaved]) this.#save(waiting);
    redraw();
  }

  /** Replaces each part of each value, however deep, by what `change` makes of it. */
  rewrite(change) {
    for (const [key, value] of this.#values) {
      const changed = JSON.stringify(value, (_, part) => change(part));
      if (changed !== JSON.stringify(value)) this.set(key, JSON.parse(changed));
    }
  }

  #save(key) {
    try {
      if (!this.#values.has(key)) this.#area.removeItem(PREFIX + key);
      else this.#area.setItem(PREFIX + key, JSON.stringify({ version: VERSION, value: this.#values.get(key) }));
      this.#unsaved.delete(key);
    } catch {
      this.#unsaved.add(key);
    }
  }

  /** A record that is damaged, or of a later release, is left alone. */
  #load(stored) {
    if (!stored.startsWith(PREFIX)) return;
    const key = stored.slice(PREFIX.length);
    this.#values.delete(key);
    try {
      const { version, value } = JSON.parse(this.#area.getItem(stored));
      if (version === VERSION) this.#values.set(key, value);
    } catch {}
  }
}

export const browserStore = new Store("localStorage");
export const tabStore = new Store("sessionStorage");
