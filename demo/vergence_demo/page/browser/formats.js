// The editor of a reply's format, and the switch for thinking. formats.py reads what they store.

import { Query, model } from "./server.js";
import { View, fill, html, show } from "./views.js";

/** A tab's name: {load(), save(changes)}, for an object that has `format` and `think`. */
export const askers = new Map();

const MODES = { text: "Text", fields: "Fields", schema: "JSON Schema" };
const object = (properties) => ({ type: "object", properties, required: Object.keys(properties) });
const text = (maxLength) => ({ type: "string", maxLength });
const price = { type: "string", pattern: "^[0-9]{1,6}\\.[0-9]{2}$" };
const EXAMPLES = Object.entries({
  Receipt: object({ shop: text(40), items: { type: "array", maxItems: 20, items: object({ name: text(40), price }) }, total: price }),
  Caption: object({ caption: text(120), tags: { type: "array", maxItems: 5, items: text(20) }, has_text: { type: "boolean" } }),
  Category: object({ category: { enum: ["photograph", "document", "screenshot", "chart", "drawing"] } }),
}).map(([name, schema]) => ({ name, schema: JSON.stringify(schema, null, 2) }));

export const formatOf = ({ format }) => ({ mode: "text", fields: [], text: "", ...format });

class Asker extends View {
  get asker() {
    return askers.get(this.getAttribute("scope"));
  }
}

class ReplyFormat extends Asker {
  #check = new Query("format");

  actions = {
    mode: (mode) => (this.format = { mode }),
    example: (index) => (this.format = { text: EXAMPLES[index].schema }),
    drop: (index) => (this.format = { fields: this.format.fields.toSpliced(index, 1) }),
  };

  get format() {
    return formatOf(this.asker.load());
  }

  set format(changes) {
    this.asker.save({ format: { ...this.format, ...changes } });
  }

  /** With an empty one after them, in which the next is written. */
  get rows() {
    const { fields } = this.format;
    return fields.at(-1)?.name === "" ? fields : [...fields, { name: "", type: model().field_types[0] }];
  }

  setUp() {
    this.addEventListener("input", ({ target }) => {
      if (target.matches("textarea")) return (this.format = { text: target.value });
      const row = target.closest(".field");
      const field = { name: row.querySelector("input").value, type: row.querySelector("select").value };
      this.format = { fields: this.rows.with(row.dataset.index, field) };
    });
  }

  draw() {
    if (!model()) return;
    const { format, rows } = this;
    const modes = Object.entries(MODES).map(([mode, label]) => html`<button name="mode" value="${mode}" aria-pressed="${String(mode === format.mode)}">${label}</button>`);
    const isBegun = { fields: rows.length > 1, schema: format.text.trim() }[format.mode];
    const problem = isBegun && this.#check.ask(format)?.refusal;
    const advice = "The model sees each field's name only as it writes it, so ask for the fields in your question too.";
    show(this, html`<div class="toggle" role="group" aria-label="Reply format"><span>Reply format</span><div>${modes}</div></div>${
      format.mode !== "text" && html`<div class="editor">${format.mode === "fields" ? rows.map(fieldRow) : schemaBox(format.text)}</div><p
        class="${problem ? "problem" : "hint"}">${problem || advice}</p>`}`);
    this.querySelectorAll("textarea").forEach((box) => fill(box, format.text));
    this.querySelectorAll(".field").forEach((row, index) => {
      fill(row.querySelector("input"), rows[index].name);
      fill(row.querySelector("select"), rows[index].type);
    });
  }
}

function fieldRow(_, index, rows) {
  const types = model().field_types.map((type) => html`<option>${type}</option>`);
  return html`<div class="field" data-index="${index}"><input aria-label="Name of field ${index + 1}" placeholder="Add a field" dir="auto"
    autocomplete="off"><select aria-label="Type of field ${index + 1}">${types}</select><button name="drop" value="${index}"
    aria-label="Remove field ${index + 1}" aria-disabled="${String(index === rows.length - 1)}">×</button></div>`;
}

/** The examples are offered only while they would replace nothing of the visitor's own. */
function schemaBox(typed) {
  const isOwn = typed.trim() && !EXAMPLES.some(({ schema }) => schema === typed);
  const examples = EXAMPLES.map(({ name }, index) => html`<button name="example" value="${index}" class="plain">${name}</button>`);
  return html`<textarea aria-label="JSON Schema" spellcheck="false" placeholder="Paste a JSON Schema"></textarea>${
    !isOwn && html`<div class="tools"><span class="hint">Examples</span>${examples}</div>`}`;
}

class ThinkingSwitch extends Asker {
  setUp() {
    this.innerHTML = html`<label><input type="checkbox"> Think first</label>`;
    this.addEventListener("change", ({ target }) => this.asker.save({ think: target.checked }));
  }

  draw() {
    this.hidden = !model()?.thinking;
    this.querySelector("input").checked = Boolean(this.asker.load().think ?? model()?.thinking?.by_default);
  }
}

export function defineFormats() {
  customElements.define("reply-format", ReplyFormat);
  customElements.define("thinking-switch", ThinkingSwitch);
}
