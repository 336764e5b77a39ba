// A message that stands beside its cause, and covers nothing.

import { View, html, redraw, show } from "./views.js";

const notes = new Map();

/** Without a title, it takes the note at `place` away. `kind` is a banner's. */
export function note(place, title, words, kind = "bad") {
  notes.set(place, title && { title, words, kind });
  redraw();
}

export const hasNote = (place) => Boolean(notes.get(place));

export function banner({ kind = "", title, words }, buttons) {
  return html`<div class="banner note ${kind}" role="alert"><span><strong>${title}.</strong> ${words}</span>${buttons}</div>`;
}

export const dismissal = html`<button name="dismiss" aria-label="Dismiss">×</button>`;

class PageNote extends View {
  actions = { dismiss: () => note(this.getAttribute("place")) };

  draw() {
    const shown = notes.get(this.getAttribute("place"));
    show(this, shown ? banner(shown, dismissal) : "");
  }
}

customElements.define("page-note", PageNote);
