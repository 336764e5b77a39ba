// The Compare tab's question and buttons. The server draws the results.

import { Numbers } from "../browser/controls.js";
import { problemWith, uploadExample, uploaded } from "../browser/files.js";
import { EMPTY, MessageBox, isEmpty } from "../browser/message_box.js";
import { hasNote, note } from "../browser/notes.js";
import { call, model, refresh } from "../browser/server.js";
import { browserStore } from "../browser/store.js";
import { View, html, show, showTab } from "../browser/views.js";

const DRAFT = "compare/draft"; // {text, files}, and for a turn of the chat {earlier: {turns, system}, withEarlier}
const draft = () => browserStore.get(DRAFT) ?? EMPTY;
const numbers = new Numbers("compare", () => browserStore.get("compare/numbers"), (all) => browserStore.set("compare/numbers", all));

async function report(title, work) {
  note("compare");
  try {
    await work();
  } catch (error) {
    note("compare", title, error.message);
  }
  refresh();
}

function compare() {
  return report("Not compared", async () => {
    if (draft().files.some((file) => file.upload)) await uploaded(draft().files);
    const { text, files, earlier, withEarlier } = draft();
    if (isEmpty({ text, files })) throw new Error("Write a question or add a picture first.");
    const lacking = files.find((file) => !file.id);
    if (lacking) throw new Error(problemWith(lacking));
    const { turns = [], system } = withEarlier ? earlier : {};
    const { reference_dtype, reference_attention } = browserStore.get("fields") ?? {};
    const question = { turns: [...turns, { text, files }], system, numbers: numbers.typed };
    await call("comparisons", { ...question, reference_dtype, reference_attention });
  });
}

/** Compares the last of a chat's `turns`, after those before it, and with the chat's limits on pictures. */
export async function compareTurn(turns, { system, think, numbers: { most_tokens = "", fewest_tokens = "" } }) {
  const [{ text, files }, withEarlier] = [turns.at(-1), turns.length > 1 || Boolean(system?.trim())];
  const earlier = withEarlier ? { turns: turns.slice(0, -1), system } : undefined;
  browserStore.set(DRAFT, { text, files, earlier, withEarlier });
  numbers.typed = { most_tokens, fewest_tokens };
  showTab("compare");
  await compare();
  const unused = [turns.at(-1).reply.is_json && "the schema", model()?.thinking && think != null && "the switch for thinking"].filter(Boolean);
  if (unused.length && !hasNote("compare")) note("compare", "Not as in the chat", `Both sides answer without ${unused.join(" or ")}.`, "warning");
}

async function tryExample() {
  const { text, picture } = model().examples[0];
  await report("Not compared", async () => {
    const files = picture ? [await uploadExample(picture)] : [];
    browserStore.set(DRAFT, { text, files });
    await compare();
  });
}

class CompareBox extends MessageBox {
  key = DRAFT;
  place = "compare";
  send = compare;

  draw() {
    const unfit = this.draft.files.filter(({ kind }) => kind && model() && !model().takes.includes(kind));
    if (unfit.length) {
      this.draft = { files: this.draft.files.filter((file) => !unfit.includes(file)) };
      note("compare", "Removed", `${model().name} does not take ${unfit.map(({ name }) => name).join(", ")}.`, "warning");
    }
    super.draw();
  }
}

class CompareButtons extends View {
  actions = { compare, example: tryExample };

  setUp() {
    this.innerHTML = html`<label><input type="checkbox"> After what came before it in the chat</label><div class="tools"><button
      name="compare" class="plain primary">Compare</button><button name="example" class="plain">Example</button></div>`;
    this.addEventListener("change", ({ target }) => browserStore.set(DRAFT, { ...draft(), withEarlier: target.checked }));
  }

  draw() {
    this.querySelector("label").hidden = !draft().earlier;
    this.querySelector("input").checked = Boolean(draft().withEarlier);
  }
}

class SavedComparisons extends View {
  actions = { choose: () => this.querySelector("input").click() };

  setUp() {
    this.addEventListener("change", ({ target }) => {
      const chosen = [...target.files];
      target.value = "";
      report("Not opened", async () => {
        if (chosen.length > 2) throw new Error("Open one saved comparison, or two to set them against each other.");
        const send = (file) => call(`comparisons/files?name=${encodeURIComponent(file.name)}`, file);
        await call("comparisons/open", await Promise.all(chosen.map(send)));
      });
    });
  }

  draw() {
    show(this, html`<button name="choose" class="plain">Open a saved comparison, or two</button><input type="file"
      accept=".json,application/json" multiple hidden>`);
  }
}

/** Holds the live view of the results, and hears its buttons. */
class CompareResults extends View {
  actions = { stop: (name) => report("Not stopped", () => call(`jobs/${name}/stop`)) };

  setUp() {
    this.addEventListener("click", ({ target }) => target.matches(".token[data-value]") && choose(target));
    // A reply is one stop for the Tab key, and the arrow keys move along its tokens.
    this.addEventListener("keydown", (event) => {
      const [reply, step] = [event.target.closest(".reply p"), { ArrowLeft: "previous", ArrowRight: "next" }[event.key]];
      const token = event.target === reply ? reply.firstElementChild : event.target[`${step}ElementSibling`];
      if (reply && step && token?.dataset.value) choose(token);
    });
  }

  draw() {}
}

function choose(token) {
  const card = token.closest(".comparison");
  for (const table of card.querySelectorAll("[data-position]")) table.hidden = table.dataset.position !== token.dataset.value;
  token.focus();
}

customElements.define("compare-box", CompareBox);
customElements.define("compare-buttons", CompareButtons);
customElements.define("saved-comparisons", SavedComparisons);
customElements.define("compare-results", CompareResults);
