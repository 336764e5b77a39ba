// A slider with a field. What is typed is stored as typed; controls.py reads it, and says what it makes of it.

import { Query, model } from "./server.js";
import { View, fill, html, redraw } from "./views.js";

/** The numbers of one tab. They are stored for each model apart, since each has its own ranges and defaults. */
export class Numbers {
  static scopes = new Map();
  #query = new Query("controls");

  constructor(scope, load, save) {
    Object.assign(this, { load, save });
    Numbers.scopes.set(scope, this);
  }

  get typed() {
    return this.load()?.[model()?.name] ?? {};
  }

  set typed(changes) {
    if (model()) this.setFor(model().name, changes);
  }

  setFor(name, changes) {
    this.save({ ...this.load(), [name]: { ...this.load()?.[name], ...changes } });
  }

  reading(name) {
    const readings = this.#query.ask(this.typed);
    return readings?.[name] && { ...readings[name], isCurrent: this.#query.isCurrent };
  }
}

class NumberControl extends View {
  setUp() {
    const label = this.getAttribute("label");
    [this.name, this.numbers] = [this.getAttribute("name"), Numbers.scopes.get(this.getAttribute("scope"))];
    this.innerHTML = html`<label><span>${label}</span><input inputmode="decimal" autocomplete="off"
      aria-label="number input for ${label}"></label><input type="range" aria-label="${label}"><p class="hint"></p>`;
    [this.field, this.slider] = this.querySelectorAll("input");
    this.addEventListener("input", ({ target }) => (this.numbers.typed = { [this.name]: target.value }));
    this.field.addEventListener("blur", redraw);
  }

  draw() {
    const reading = this.numbers.reading(this.name);
    this.hidden = !reading;
    if (!reading) return;
    const { value, scale, remark, problem, isCurrent } = reading;
    const typed = this.numbers.typed[this.name] ?? "";
    Object.assign(this.slider, scale, { hidden: !scale, disabled: scale?.min === scale?.max });
    if (isCurrent && !problem) fill(this.slider, value);
    if (document.activeElement !== this.field) fill(this.field, isCurrent && !problem ? value : typed || value);
    this.field.ariaInvalid = String(Boolean(problem));
    Object.assign(this.querySelector("p"), { textContent: problem || remark, className: problem ? "problem" : "hint" });
  }
}

export const defineControls = () => customElements.define("number-control", NumberControl);
