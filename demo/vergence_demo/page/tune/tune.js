// Tuning's form, which adds `tries` and `expected` to the Batch tab's, and the frame of its result.

import { form, order, report, save } from "../batch/batch.js";
import { Numbers } from "../browser/controls.js";
import { note } from "../browser/notes.js";
import { call, topic } from "../browser/server.js";
import { View, fill, html, redraw, show } from "../browser/views.js";

const TITLES = { quantization: "Quantizations", dtype: "Language model's dtypes", vision_dtype: "Vision tower's dtypes" };
const tries = () => form().tries ?? {};
const saveTries = (changes) => save({ tries: { ...tries(), ...changes } });

/** A view whose buttons rest while the last one's work is under way. */
class Acting extends View {
  isBusy = false;

  async act(title, work) {
    if (this.isBusy) return;
    this.isBusy = true;
    redraw();
    await report(title, work);
    this.isBusy = false;
    redraw();
  }
}

class TuneForm extends Acting {
  actions = {
    tune: () => this.act("Not started", () => this.#start()),
    choose: () => this.querySelector("[type=file]").click(),
    remove: () => save({ expected: undefined }),
  };

  setUp() {
    this.innerHTML = html`<details><summary>Find the cheapest setting</summary><p class="hint">Reads these files once for
      each setting, and scores the answers. The settings above are the baseline.</p><label class="beside">Tokens for an
      image to try<input name="tokens" placeholder="a half, a quarter, an eighth" autocomplete="off"></label><div></div><label
      class="beside">Another checkpoint<input name="model" placeholder="a hub id or a folder" autocomplete="off"></label><div></div>
      <input type="file" accept=".csv,.tsv,.jsonl,.txt" hidden></details>`;
    this.addEventListener("input", ({ target: { type, name, value, checked } }) => {
      if (type === "text") saveTries({ [name]: value });
      if (type === "checkbox") saveTries({ [name]: [...(tries()[name] ?? []).filter((one) => one !== value), ...(checked ? [value] : [])] });
    });
    this.querySelector("[type=file]").addEventListener("change", ({ target }) => {
      const [blob] = target.files;
      target.value = "";
      if (blob) this.act("Not added", async () => save({ expected: await call(`files?unread=true&name=${encodeURIComponent(blob.name)}`, blob) }));
    });
  }

  async #start() {
    await call("tuning", { ...(await order()), tries: topic("triable") ? tries() : { tokens: tries().tokens } });
    document.querySelector("tune-job").scrollIntoView({ block: "nearest" });
  }

  draw() {
    const [[choices, tools], triable, { expected }] = [this.querySelectorAll("details > div"), topic("triable"), form()];
    for (const field of this.querySelectorAll(".beside input")) fill(field, tries()[field.name] ?? "");
    this.querySelector("[name=model]").parentElement.hidden = !triable;
    const group = ([name, values]) => html`<fieldset><legend>${TITLES[name]}</legend>${
      values.map((value) => html`<label><input type="checkbox" name="${name}" value="${value}"> ${value}</label>`)}</fieldset>`;
    show(choices, triable ? html`${Object.entries(triable).map(group)}<p class="hint">Each of these reloads the engine for
      everyone while it is tried.</p>` : html`<p class="hint">Dtypes, quantizations and checkpoints are the operator's to try.</p>`);
    for (const box of choices.querySelectorAll("input")) box.checked = Boolean(tries()[box.name]?.includes(box.value));
    show(tools, html`<p class="hint">${expected ? `Scored against ${expected.name}.` :
      "Expected values are a CSV with a column id, such as a job's own, corrected. Without them, the baseline's answers count as right."
      }</p><div class="tools"><button name="${expected ? "remove" : "choose"}" class="plain">${expected ? "Remove the" : "Add"} expected
      values</button><button name="tune" class="plain primary" aria-disabled="${String(this.isBusy)}">Tune</button></div>`);
  }
}

class TuneJob extends Acting {
  #chosen = "";

  actions = {
    stop: () => this.act("Not stopped", () => call("jobs/tuning/stop")),
    delete: () => this.act("Not deleted", () => call("tuning/delete")),
    apply: () => this.act("Not applied", () => this.#apply()),
    choose: (number) => ((this.#chosen = number), redraw()),
  };

  async #apply() {
    note("batch", "Applying", "If the engine has to reload, running replies end first.", "");
    const { model, tokens } = await call("tuning/apply");
    for (const numbers of tokens ? Numbers.scopes.values() : []) numbers.setFor(model, { most_tokens: tokens });
    note("batch", "Applied", "It holds for Chat too.", "good");
  }

  draw() {
    const markup = topic(`tuning/${this.#chosen}`);
    if (markup !== undefined) show(this, markup);
  }
}

customElements.define("tune-form", TuneForm);
customElements.define("tune-job", TuneJob);
