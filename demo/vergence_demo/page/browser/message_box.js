// The box for words and files, in Chat and in Compare. Its content is a stored draft: {text, files}.

import { Camera, Microphone } from "./capture.js";
import { abandon, isUploading, nameOf, problemWith, thumbnailOf, upload } from "./files.js";
import { note } from "./notes.js";
import { model } from "./server.js";
import { browserStore } from "./store.js";
import { View, fill, html, show } from "./views.js";

export const EMPTY = { text: "", files: [] };
export const isEmpty = ({ text, files }) => !text.trim() && !files.length;

const ICONS = {
  attach: "m21 11-9 9a5.5 5.5 0 0 1-8-8l9-9a3.7 3.7 0 0 1 5.3 5.3l-9 9a1.8 1.8 0 0 1-2.6-2.6l8-8",
  camera: "M3 8h4l2-3h6l2 3h4v12H3zM12 10a3.5 3.5 0 1 0 0 7 3.5 3.5 0 0 0 0-7",
  record: "M9 5a3 3 0 0 1 6 0v6a3 3 0 0 1-6 0zM5 11a7 7 0 0 0 14 0M12 18v4",
  send: "M12 20V5M5 11l7-7 7 7",
  stop: "M7 7h10v10H7z",
};

function iconButton(name, label, classes = "") {
  return html`<button name="${name}" class="icon ${classes}" aria-label="${label}" title="${label}"><svg
    viewBox="0 0 24 24" aria-hidden="true"><path d="${ICONS[name]}"/></svg></button>`;
}

/** A subclass gives the draft's `key`, the `place` of its notes, `send()`, and perhaps `isBusy` and `stop()`. */
export class MessageBox extends View {
  actions = {
    attach: () => this.querySelector("[type=file]").click(),
    remove: (index) => this.#remove(Number(index)),
    camera: () => this.#capture(Camera),
    record: () => this.#capture(Microphone),
    send: () => this.send(),
    stop: () => this.stop(),
  };

  get draft() {
    return browserStore.get(this.key) ?? EMPTY;
  }

  set draft(changes) {
    browserStore.set(this.key, { ...this.draft, ...changes });
  }

  setUp() {
    this.innerHTML = html`<div class="capture"></div><div class="thumbnails"></div><div class="line"><span
      class="sources"></span><textarea rows="1" dir="auto" aria-label="${this.getAttribute("label")}"></textarea><span
      class="sending"></span></div><input type="file" multiple hidden>`;
    this.field = this.querySelector("textarea");
    this.field.addEventListener("input", () => (this.draft = { text: this.field.value }));
    this.field.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      this.send();
    });
    this.field.addEventListener("paste", (event) => {
      if (!event.clipboardData.getData("text/plain")) event.preventDefault();
      this.attach(event.clipboardData.files);
    });
    this.querySelector(".thumbnails").addEventListener("input", ({ target: { dataset, value } }) => {
      this.draft = { files: this.draft.files.with(dataset.index, { ...this.draft.files[dataset.index], pages: value }) };
    });
    this.querySelector("[type=file]").addEventListener("change", ({ target }) => {
      this.attach(target.files);
      target.value = "";
    });
  }

  drop({ files }) {
    this.attach(files);
  }

  attach(blobs) {
    if (!blobs.length) return;
    const most = model()?.most_files;
    if (this.draft.files.length + blobs.length > most) return note(this.place, "Not attached", `A message takes at most ${most} files.`);
    this.draft = { files: [...this.draft.files, ...[...blobs].map((blob) => upload(blob))] };
  }

  draw() {
    const [{ text, files }, takes] = [this.draft, model()?.takes ?? []];
    const sources = [
      takes.length > 0 && iconButton("attach", "Attach files"),
      takes.includes("image") && iconButton("camera", "Webcam"),
      takes.includes("audio") && iconButton("record", "Record audio"),
    ];
    const sending = this.isBusy ? iconButton("stop", "Stop", "stop-button") : iconButton("send", "Send", "submit-button");
    show(this.querySelector(".sources"), html`${sources}`);
    show(this.querySelector(".sending"), this.stop ? sending : "");
    show(this.querySelector(".thumbnails"), html`${files.map(chip)}`);
    this.querySelectorAll(".chip input").forEach((pages) => fill(pages, files[pages.dataset.index].pages ?? ""));
    this.field.placeholder = model()?.invitation ?? "";
    fill(this.field, text);
  }

  #remove(index) {
    abandon(this.draft.files[index]);
    this.draft = { files: this.draft.files.toSpliced(index, 1) };
    note(this.place);
    if (index === this.draft.files.length) this.field.focus(); // its button is about to go
  }

  async #capture(Device) {
    const booth = this.querySelector(".capture");
    if (booth.firstChild) return booth.firstChild.remove();
    try {
      await booth.appendChild(new Device()).open((file) => this.attach([file]));
    } catch (error) {
      booth.replaceChildren();
      const cause = isSecureContext ? `${error.message}.` : "Browsers give it only to localhost and to HTTPS pages.";
      note(this.place, `No ${Device.title}`, cause);
    }
  }
}

function chip(file, index) {
  const problem = problemWith(file);
  const state = isUploading(file) ? "uploading" : "thumbnail-item";
  const sign = { audio: "♪", video: "▶" }[file.kind] ?? "…";
  const picture = !problem && file.kind === "image" ? html`<img src="${thumbnailOf(file)}" alt="">` : html`<i>${problem ? "!" : sign}</i>`;
  const pages = !problem && file.page_count > 1 && html`<label>pages <input data-index="${index}" placeholder="1-${file.page_count}"
    aria-label="Pages of ${file.name}" title="Such as 1-3,7" autocomplete="off"></label>`;
  return html`<div class="chip ${state} ${problem && "bad"}">${picture}${problem ? html`<span>${problem}</span>` : nameOf(file)}${pages}<button
    name="remove" value="${index}" aria-label="Remove file ${file.name}" title="Remove file">×</button></div>`;
}

// A file that is dropped anywhere goes to the box in view. By itself the browser would leave the page to show it.
for (const type of ["dragover", "drop"]) {
  document.addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    const box = [...document.querySelectorAll(".message-box, batch-files")].find((one) => one.offsetParent);
    if (type === "drop") box?.drop(event.dataTransfer);
  });
}
