// The Batch tab's form, and the frames of its jobs. The server draws what is in those.
//
//   batch/files  the files, as a message's
//   batch/form   {prompt, pages, reread, format, think, numbers, tries, expected}
//   batch/last   the name of the job that was started last

import { Numbers } from "../browser/controls.js";
import { abandon, isUploading, nameOf, problemWith, upload, uploadExample, uploaded } from "../browser/files.js";
import { askers, formatOf } from "../browser/formats.js";
import { banner, dismissal, note } from "../browser/notes.js";
import { Query, call, model, refresh, topic } from "../browser/server.js";
import { browserStore } from "../browser/store.js";
import { View, fill, html, redraw, show, trusted } from "../browser/views.js";

const FILES_LISTED = 5;
const inOrder = new Intl.Collator(undefined, { numeric: true }).compare;
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

export const form = () => browserStore.get("batch/form") ?? {};
export const save = (changes) => browserStore.set("batch/form", { ...form(), ...changes });
const numbers = new Numbers("batch", () => form().numbers, (all) => save({ numbers: all }));
askers.set("batch", { load: form, save });

/** One that was added twice stands once. */
function files() {
  const stored = browserStore.get("batch/files") ?? [];
  return [...new Map(stored.map((file) => [file.upload ?? `${file.id}/${file.name}`, file])).values()];
}

const setFiles = (all) => browserStore.set("batch/files", all);
const isFaulty = (file) => !file.id && !isUploading(file);

/** What the form asks for, once its files have arrived. */
export async function order() {
  if (files().length && !form().prompt?.trim()) throw new Error("Write the prompt, which is asked of each file.");
  while (files().some(isUploading)) await uploaded(files());
  if (!files().length) throw new Error("Add some files first.");
  if (files().some(isFaulty)) throw new Error(`${problemWith(files().find(isFaulty))} Remove it, or add it again.`);
  return { ...form(), files: files(), numbers: numbers.typed };
}

export async function report(title, work) {
  note("batch");
  try {
    await work();
  } catch (error) {
    note("batch", title, error.message);
  }
  refresh();
}

/** Each file in or below a dropped entry, as [path, blob]. */
async function filesIn(entry) {
  if (entry.isFile) return [[entry.fullPath.slice(1), await new Promise(entry.file.bind(entry))]];
  const [reader, found] = [entry.createReader(), []];
  for (let some; (some = await new Promise(reader.readEntries.bind(reader))).length; ) found.push(...(await Promise.all(some.map(filesIn))));
  return found.flat();
}

class BatchFiles extends View {
  actions = {
    choose: (which) => this.querySelectorAll("input")[which].click(),
    remove: (index) => this.#keep((_, at) => at !== Number(index)),
    faulty: () => this.#keep((file) => !isFaulty(file)),
    clear: () => this.#keep(() => false),
  };

  setUp() {
    this.innerHTML = html`<div></div><input type="file" multiple hidden><input type="file" webkitdirectory hidden>`;
    this.addEventListener("change", ({ target }) => {
      this.#add([...target.files].map((blob) => [blob.webkitRelativePath || blob.name, blob]));
      target.value = "";
    });
  }

  drop({ items }) {
    const found = [...items].filter(({ kind }) => kind === "file").map((item) => {
      const entry = item.webkitGetAsEntry();
      return entry?.isDirectory ? filesIn(entry) : [[item.getAsFile().name, item.getAsFile()]];
    });
    Promise.all(found).then((all) => this.#add(all.flat()), (error) => note("batch", "Not added", error.message));
  }

  #add(found) {
    const [shown, most] = [found.filter(([path]) => !/(^|\/)\./.test(path)), Number(this.getAttribute("most"))];
    const names = new Set(shown.map(([path]) => path));
    const kept = files().filter((file) => !(isFaulty(file) && names.has(file.name)));
    if (kept.length + shown.length > most) return note("batch", "Not added", `This tab takes ${counted(most, "file")}. For more, use the command vergence batch.`);
    note("batch", shown.length < found.length && "Skipped", `${counted(found.length - shown.length, "hidden file")}.`, "");
    setFiles([...kept, ...shown.sort(([a], [b]) => inOrder(a, b)).map(([path, blob]) => upload(blob, path, true))]);
  }

  #keep(isKept) {
    files().filter((file, index) => !isKept(file, index)).forEach(abandon);
    setFiles(files().filter(isKept));
    note("batch");
  }

  draw() {
    const all = files();
    const [waiting, faulty] = [all.filter(isUploading), all.filter(isFaulty)];
    const rows = [...new Set([...faulty, ...all])].slice(0, FILES_LISTED).map((file) => html`<li>${
      problemWith(file) ? html`<span class="problem">${problemWith(file)}</span>` : nameOf(file)}<button name="remove"
      value="${all.indexOf(file)}" aria-label="Remove file ${file.name}">×</button></li>`);
    const title = all.length ? counted(all.length, "file") + (waiting.length ? `, ${waiting.length} to upload` : "") : "Drop pictures, PDFs or a folder";
    const button = (name, label, value) => html`<button name="${name}" value="${value}" class="plain">${label}</button>`;
    show(this.firstChild, html`<strong role="status">${title}</strong><div class="tools">${[
      button("choose", "Add files", 0),
      button("choose", "Add a folder", 1),
      faulty.length > 0 && button("faulty", `Remove the ${faulty.length} faulty`),
      all.length > 0 && button("clear", "Remove all"),
    ]}</div><ul>${rows}</ul>${all.length > rows.length && html`<p class="hint">and ${all.length - rows.length} more</p>`}`);
  }
}

class BatchForm extends View {
  #isStarting = false;

  actions = { start: () => report("Not started", () => this.#start()), sample: () => report("No example", fillInExample) };

  setUp() {
    this.fields = this.querySelectorAll(":scope > label > [name]");
    for (const field of this.fields) field.addEventListener("input", () => save({ [field.name]: field.type === "checkbox" ? field.checked : field.value }));
  }

  async #start() {
    this.#isStarting = true;
    redraw();
    try {
      browserStore.set("batch/last", await call("batches", await order()));
      if (matchMedia("(max-width: 700px)").matches) document.querySelector("batch-jobs").scrollIntoView();
    } finally {
      this.#isStarting = false;
      redraw();
    }
  }

  draw() {
    const [prompt, pages, reread] = this.fields;
    for (const field of [prompt, pages]) fill(field, form()[field.name] ?? "");
    reread.checked = Boolean(form().reread);
    reread.parentElement.hidden = formatOf(form()).mode === "text";
    const hasExample = model()?.batch_example && !files().length && !form().prompt;
    show(this.lastChild, html`<button name="start" class="plain primary" aria-disabled="${String(this.#isStarting)}">Start</button>${
      hasExample && html`<button name="sample" class="plain">Example</button>`}`);
  }
}

async function fillInExample() {
  const { prompt, fields, files: names } = model().batch_example;
  setFiles(await Promise.all(names.map((name) => uploadExample(name, true))));
  save({ prompt, format: { ...formatOf(form()), mode: "fields", fields } });
}

class BatchJobs extends View {
  #known = new Set(); // a job that has only just started is not yet in the news, and is not lost
  #first = browserStore.get("batch/last");
  #drawn;

  actions = { dismiss: () => browserStore.set("batch/last", undefined) };

  draw() {
    const [names, last] = [topic("batches"), browserStore.get("batch/last")];
    if (!names) return;
    names.forEach((name) => this.#known.add(name));
    const isLost = last && !names.includes(last) && (last === this.#first || this.#known.has(last));
    const lost = { kind: "warning", title: "Gone", words: "The server has restarted, or a day has passed, so it no longer has your last job." };
    const invitation = "Ask the same of many pictures and pages, and get a row for each. A job goes on when this page is closed.";
    show(this, html`<div>${isLost ? banner(lost, dismissal) : !names.length && html`<div class="banner">${invitation}</div>`}</div>${
      names.map((name) => html`<batch-job name="${name}"></batch-job>`)}${
      names.length > 0 && html`<p class="hint">The server keeps your last ten jobs for 24 hours, or until it stops.</p>`}`);
    if (this.#drawn !== String(names)) redraw(); // a frame may have got another job's name
    this.#drawn = String(names);
  }
}

const places = new Map(); // a job's name: {first, which}, the rows that it shows

class BatchJob extends View {
  #shown; // the name of the job whose rows stay until the next have come

  actions = {
    stop: () => report("Not stopped", () => call(`jobs/${this.name}/stop`)),
    resume: () => report("Not started", () => call(`batches/${this.name}/resume`)),
    delete: () => confirm("Delete this job's rows?") && report("Not deleted", () => this.#delete()),
    turn: (first) => this.#move({ first }),
    filter: () => this.#move({ first: 0, which: this.place.which === "all" ? "flagged" : "all" }),
  };

  get name() {
    return this.getAttribute("name");
  }

  get place() {
    return places.get(this.name) ?? { first: 0, which: "all" };
  }

  setUp() {
    this.addEventListener("click", ({ target }) => {
      const row = getSelection().isCollapsed && target.closest("tr.item");
      if (row) document.querySelector("batch-item").open(this, row.querySelector("button").value);
    });
  }

  #move(changes) {
    places.set(this.name, { ...this.place, ...changes });
    redraw();
  }

  async #delete() {
    const { name } = this;
    if (browserStore.get("batch/last") === name) browserStore.set("batch/last", undefined);
    await call(`batches/${name}/delete`);
  }

  draw() {
    const markup = topic(`batch/${this.name}/${this.place.first}/${this.place.which}`);
    if (markup !== undefined || this.#shown !== this.name) show(this, markup ?? "");
    this.#shown = this.name;
  }
}

/** One item beside its picture, over the page. */
class BatchItem extends View {
  #query = new Query("batches/item");
  #shown;

  actions = { close: () => this.firstChild.close(), step: (by) => this.#step(Number(by)) };

  setUp() {
    this.innerHTML = html`<dialog aria-label="An item and its picture"></dialog>`;
    this.addEventListener("click", ({ target }) => target === this.firstChild && target.close());
    this.addEventListener("keydown", ({ key }) => this.#step({ ArrowLeft: -1, ArrowRight: 1 }[key]));
  }

  open(job, id) {
    this.#shown = { name: job.name, id, ids: [...job.querySelectorAll("[name=item]")].map(({ value }) => value) };
    this.#query.forget();
    this.draw();
    this.firstChild.showModal();
  }

  #neighbour(by) {
    return this.#shown.ids[this.#shown.ids.indexOf(this.#shown.id) + by];
  }

  #step(by) {
    this.#shown.id = this.#neighbour(by) ?? this.#shown.id;
    redraw();
  }

  draw() {
    if (!this.#shown) return;
    const { name, id } = this.#shown;
    const answer = this.#query.ask({ name, id });
    const step = (by, label) => html`<button name="step" value="${by}" class="plain" aria-disabled="${String(!this.#neighbour(by))}">${label}</button>`;
    const content = !this.#query.isCurrent ? html`<p class="waiting">Loading…</p>` : (answer.refusal ?? trusted(answer.html));
    show(this.firstChild, html`<div><header class="tools"><h3>${id}</h3>${step(-1, "Previous")}${step(1, "Next")}<button name="close"
      class="plain" autofocus>Close</button></header><div class="pair">${content}</div></div>`);
  }
}

customElements.define("batch-files", BatchFiles);
customElements.define("batch-form", BatchForm);
customElements.define("batch-jobs", BatchJobs);
customElements.define("batch-job", BatchJob);
customElements.define("batch-item", BatchItem);
